"""A chain in chunks is eager's to within rounding, and any other use of it is eager's or an error."""

import copy
import warnings

import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import remat_opt.torch as rt
from tests.support.torch_checks import assert_like_eager, gradients
from tests.support.torch_models import measured_peak, resident_bytes, step

pytestmark = pytest.mark.usefixtures("seeded_torch")

WIDTH, WIDE, SHAPE = 4, 256, (2, 301)  # no chunk divides the rows
WIDE_BYTES = 8 * WIDE * SHAPE[0] * SHAPE[1]
COLUMNS = torch.arange(WIDE).double().sin()


class Block(nn.Module):
    def __init__(self, body, *, bias=True, dtype=torch.float64):
        super().__init__()
        self.first, self.body = nn.Linear(WIDTH, WIDTH), body
        self.gate, self.up = nn.Linear(WIDTH, WIDE, bias), nn.Linear(WIDTH, WIDE, bias)
        self.fused, self.down = nn.Linear(WIDTH, 2 * WIDE, bias), nn.Linear(WIDE, WIDTH, bias)
        self.to(dtype)

    def forward(self, x):
        return {"loss": self.body(self, self.first(x)).square().mean()}


def plain(m, x):
    return m.down(functional.gelu(m.up(x)))


def gated(m, x):
    return m.down(functional.silu(m.gate(x)) * m.up(x))


def fused(m, x):
    gate, up = m.fused(x).chunk(2, dim=-1)
    return m.down(up * functional.silu(gate))


def by_addmm(m, x):
    up, down = m.up.weight.T, m.down.weight.T
    h = torch.addmm(m.up.bias, x.view(-1, WIDTH), up).view(*SHAPE, WIDE)
    h = 0.5 * h * (1.0 + torch.tanh(0.8 * (h + 0.044715 * torch.pow(h, 3.0))))
    return torch.addmm(m.down.bias, h.view(-1, h.size(-1)), down)


def in_place(m, x):
    h = m.up(x)
    functional.relu(h, inplace=True)
    return m.down(h).add_(x)


def read_afterwards(m, x):
    h = m.up(x).relu()
    return m.down(h) + h.mean()


def without_gradient(m, x):
    h = m.up(x)
    with torch.no_grad():
        scale = h.sigmoid()
    return m.down(h * scale)


def rows_swapped(m, x):
    h, order = m.up(x), torch.tensor([1, 0])
    return m.down(h[order] * h)


def batch(shape=SHAPE, dtype=torch.float64):
    return {"x": torch.randn(*shape, WIDTH, dtype=dtype)}


def was_split(wrapped):
    return any("remat_opt.split_" in node.extra.get("op", "") for node in wrapped.graph.operations)


def wrap(model, budget="min", **options):
    return rt.wrap(model, budget, **{"costs": "estimate", "time_limit": 0.05, **options})


def compare(model, script=lambda m: step(m, batch()), *, wrapped=None, tolerance=1e-12):
    wrapped = wrapped or wrap(copy.deepcopy(model))
    return assert_like_eager(wrapped, model, script, steps=3, rtol=tolerance, atol=tolerance)


CHAINS = {
    "plain": plain,
    "gated": gated,
    "fused": fused,
    "split": lambda m, x: m.down(torch.mul(*m.fused(x).split([WIDE, WIDE], -1))),
    "in place": in_place,
    "options": lambda m, x: m.down(functional.leaky_relu(functional.gelu(m.up(x), approximate="tanh"), 0.3)),
    "arithmetic": lambda m, x: m.down((1 - m.gate(x).sigmoid()) ** 2 / 3 - 2 * -m.up(x).clamp(max=0.5)),
    "no dropout": lambda m, x: m.down(functional.dropout(m.up(x).relu(), 0.0).flatten(0, 1)),
    "shared weights": lambda m, x: gated(m, m.down(m.up(x).tanh() * m.up(x))),
    "a constant for each column": lambda m, x: m.down(m.up(x).relu() * COLUMNS),
    "some rows": lambda m, x: m.down(m.up(x).relu()[:, 1:].transpose(0, 1)),
    "read afterwards": read_afterwards,
    "another input": lambda m, x: m.down(m.gate(x) * m.up(x.flip(1))),
    "no_grad": without_gradient,
    "rows in another order": rows_swapped,
    "checkpoint": lambda m, x: m.down(checkpoint(torch.sin, m.up(x), use_reentrant=False)),
    "reentrant": lambda m, x: m.down(checkpoint(torch.sin, m.up(x), use_reentrant=True)),
    "a norm": lambda m, x: m.down(functional.layer_norm(m.up(x), [WIDE], m.gate.bias, COLUMNS)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_runs_in_chunks(name):
    wrapped = compare(Block(CHAINS[name], bias=name != "gated"))
    assert was_split(wrapped)
    assert max(node.cost_ram for node in wrapped.graph.nodes) < WIDE_BYTES


def test_a_function_with_addmm_and_a_gelu_written_out():
    model, arguments = Block(by_addmm), batch()
    twin, wrapped = copy.deepcopy(model), wrap(lambda x: model(x))
    for _ in range(3):
        torch.testing.assert_close(step(wrapped, arguments), step(twin, arguments), rtol=1e-12, atol=1e-12)
    assert was_split(wrapped)
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-12, atol=1e-12)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def written(m, x):
    h = m.up(x)
    view, copied = h.view(-1, WIDE), h * 2
    functional.hardtanh(view, inplace=True)
    h[..., 0] = 1
    return m.down(h + copied)


def hooked(m, x):
    h = m.up(x)
    h.register_hook(lambda gradient: 2 * gradient)
    return m.down(h.relu())


def input_changed(m, x):
    m.up.requires_grad_(False)
    h = m.up(x)
    x.mul_(2)
    return m.down(h.relu())


OTHER_USES = {
    "dropout": lambda m, x: m.down(functional.dropout(m.up(x).relu(), 0.5)),
    "across rows": lambda m, x: m.down(torch.cat(m.up(x).chunk(2, 0)[::-1]).cumsum(1)),
    "broadcast": lambda m, x: m.down(m.up(x).view(-1, 1, WIDE) * m.gate(x).view(-1, WIDE)[:2]),
    "written": written,
    "hook": hooked,
    "input changed": input_changed,
    "compiled": lambda m, x: m.down(torch.compile(lambda h: h.sin().cumsum(1), backend="eager")(m.up(x))),
    "custom function": lambda m, x: m.down(Cubed.apply(functional.relu(m.up(x), inplace=True))),
    "custom identity": lambda m, x: m.down(Reversed.apply(m.up(x)).relu()),
    "custom write": lambda m, x: m.down(DoubledInPlace.apply(m.up(x))),
    "written before a custom function": lambda m, x: m.down(Cubed.apply(m.up(x).mul_(2))),
}


@pytest.mark.filterwarnings("ignore::remat_opt.BudgetWarning")
@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_is_computed_whole(name):
    assert not was_split(compare(Block(OTHER_USES[name])))


def test_a_scripted_activation():
    script = torch.jit.CompilationUnit("def f(h, b):\n    return (2 * b + h).sin() * h\n")
    compare(Block(lambda m, x: m.down(script.f(m.up(x), m.gate.bias))))


def test_a_script_that_writes_to_a_wide_value_is_refused():
    script = torch.jit.CompilationUnit("def f(h):\n    return h.mul_(2)\n")
    with pytest.raises(RuntimeError, match="failed in the TorchScript"):
        step(wrap(Block(lambda m, x: m.down(script.f(m.up(x))))), batch())


def test_a_modules_backward_hook_is_called():
    model = Block(plain)
    model.up.register_full_backward_hook(lambda _, found, __: (2 * found[0],))
    compare(model)


@pytest.mark.parametrize("frozen", ["gate up down", "first gate", "first gate up"])
def test_frozen_parts(frozen):
    model = Block(gated)
    for name in frozen.split():
        getattr(model, name).requires_grad_(False)
    assert was_split(compare(model, wrapped=wrap(copy.deepcopy(model), costs=None)))


def test_a_second_derivative():
    def script(model):
        found = torch.autograd.grad(model(**batch())["loss"], model.up.weight, create_graph=True)
        found[0].square().sum().backward()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ro.BudgetWarning)
        assert was_split(compare(Block(CHAINS["shared weights"]), script))


@pytest.mark.parametrize("kind", ["autocast", "bfloat16"])
def test_low_precision_is_no_further_from_the_truth_than_eager(kind):
    truth, arguments = Block(gated, dtype=torch.float32), batch((2, 1100), torch.float32)
    dtype = torch.float32 if kind == "autocast" else torch.bfloat16
    eager = copy.deepcopy(truth).to(dtype)
    wrapped, errors = wrap(copy.deepcopy(eager), costs=None), []
    step(truth, arguments)
    for model in (wrapped, eager):
        with torch.autocast("cpu", enabled=kind == "autocast"):
            loss = model(arguments["x"].to(dtype))["loss"]
        loss.backward()
        assert loss.dtype == torch.bfloat16
        pairs = zip(gradients(model), gradients(truth), strict=True)
        errors.append(sum((a - b).norm() / b.norm() for a, b in pairs if b is not None))
    assert was_split(wrapped)
    assert errors[0] <= 1.5 * errors[1]


def test_a_value_that_a_hook_keeps_is_right_after_the_optimizers_step_and_has_no_gradient():
    model, arguments, kept = Block(plain), batch(), []
    model.up.register_forward_hook(lambda _, __, result: kept.append(result))
    model(**arguments)
    step(wrap(model), arguments)
    torch.optim.SGD(model.parameters(), 1).step()
    assert torch.equal(*kept)
    with pytest.raises(ro.TraceError, match="get no gradient"):
        kept[1].retain_grad()


def test_a_weight_that_is_changed_unseen_before_the_backward_pass_is_refused():
    model = Block(plain)
    loss = wrap(model)(**batch())["loss"]
    model.up.bias.data[-1] += 1
    with pytest.raises(ro.TraceError, match="changed since"):
        loss.backward()


def test_a_head_that_looks_like_the_start_of_a_chain_is_still_split():
    labels = torch.randint(WIDE, SHAPE).flatten()
    model = Block(lambda m, x: functional.cross_entropy(m.up(plain(m, x)).view(-1, WIDE) / 2, labels))
    wrapped = compare(model)
    assert sum("remat_opt.split_" in node.extra.get("op", "") for node in wrapped.graph.operations) == 2


@pytest.mark.parametrize("split", [None, True])
def test_it_splits_only_where_it_must(split):
    model = Block(gated)
    for budget in (7 * WIDE_BYTES, "100%"):
        wrapped = wrap(copy.deepcopy(model), budget, split=split)
        assert not was_split(compare(model, wrapped=wrapped, tolerance=0))
    wrapped, arguments = wrap(copy.deepcopy(model), "30%", split=split), batch()
    assert was_split(compare(model, wrapped=wrapped))
    assert 0.15 <= wrapped.plan.budget / measured_peak(model, arguments) <= 0.31


def test_a_step_that_is_longer_than_the_first_is_split_in_time():
    wrapped = wrap(Block(gated), int(5.06 * WIDE_BYTES))
    step(wrapped, batch((2, 30)))
    assert not was_split(wrapped)
    step(wrapped, batch())
    assert was_split(wrapped)


def test_a_budget_that_only_splitting_meets_says_so():
    with pytest.raises(ro.NoPlanError, match="Leaving out split=False would need about"):
        wrap(Block(gated), WIDE_BYTES, split=False, optimizer_in_backward=True)(**batch())


def test_an_error_names_what_kept_a_chain_whole_and_other_things_to_change():
    model = Block(lambda m, x: m.down(functional.dropout(functional.gelu(m.up(x)), 0.1)))
    step(model, batch())
    with pytest.raises(ro.NoPlanError) as caught:
        wrap(model, WIDE_BYTES, optimizer_in_backward=True)(**batch())
    for part in ("`dropout` computes", "Call zero_grad", "no parameter has a post-accumulate hook"):
        assert part in str(caught.value)
    assert "--" not in str(caught.value)


SIZES = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
SIZES |= {"use_cache": False, "max_position_embeddings": 64}
LANGUAGE_MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=1024)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_inner=1024)),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_by_default_a_language_model_trains_in_less_than_one_wide_tensor(name):
    model, tokens = LANGUAGE_MODELS[name]().train(), torch.randint(100, (16, 64))
    arguments = {"input_ids": tokens, "labels": tokens.clone()}
    budget = resident_bytes(model, arguments) + 4 * 1024 * tokens.numel()
    wrapped = rt.wrap(copy.deepcopy(model), budget)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.BudgetWarning)
        compare(model, lambda m: step(m, arguments), wrapped=wrapped, tolerance=2e-6)
    assert measured_peak(wrapped, arguments) <= budget
