"""A split loss is eager's to within rounding, and logits that are read are eager's or an error."""

import copy
import itertools
import sys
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
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import remat_opt.torch as rt
from tests.support.torch_checks import assert_identical, assert_like_eager, gradients
from tests.support.torch_models import measured_peak, peak_of, resident_bytes, step

pytestmark = pytest.mark.usefixtures("seeded_torch")

CLASSES, WIDTH, SHAPE = 500, 8, (4, 40)


def flat(logits, labels, **options):
    return functional.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), **options)


class Language(nn.Module):
    def __init__(self, loss=flat, *, tied=True, bias=False, dtype=torch.float64):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, WIDTH, padding_idx=3)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head, self.loss = nn.Linear(WIDTH, CLASSES, bias=bias), loss
        if tied:
            self.head.weight = self.embed.weight
        self.to(dtype)

    def forward(self, tokens, labels=None):
        logits = self.head(self.body(self.embed(tokens)))
        return logits if labels is None else {"loss": self.loss(logits, labels), "logits": logits}


def batch():
    tokens, labels = torch.randint(8, SHAPE), torch.randint(CLASSES, SHAPE)
    return {"tokens": tokens, "labels": labels.masked_fill(torch.rand(SHAPE) < 0.3, -100)}


def was_split(wrapped):
    return any("split_cross_entropy" in str(node) for node in wrapped.graph.order)


def compare(model, script, *, tolerance=1e-12, budget="100%", **options):
    wrapped = rt.wrap(copy.deepcopy(model), budget, **{"split": True, "costs": "estimate", **options})
    return assert_like_eager(wrapped, model, script, steps=3, rtol=tolerance, atol=tolerance)


def train(model):
    loss = model(**batch())["loss"]
    (3 * loss).sum().backward() if loss.dim() == 0 else loss.backward(torch.rand_like(loss))
    return loss.detach()


@pytest.mark.parametrize(
    ("reduction", "weighted", "smoothing", "bias"),
    list(itertools.product(["mean", "sum", "none"], [False, True], [0.0, 0.2], [False, True])),
)
def test_every_form_of_cross_entropy(reduction, weighted, smoothing, bias):
    weight = torch.rand(CLASSES, dtype=torch.float64) if weighted else None
    criterion = nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=smoothing)
    model = Language(
        lambda logits, labels: criterion(logits.flatten(0, 1), labels.flatten()), bias=bias, tied=not bias
    )
    assert was_split(compare(model, train))


ROW_WISE = {
    "shifted": lambda x, y: flat(x[..., :-1, :].contiguous(), y[..., 1:].contiguous()),
    "a scale for each class": lambda x, y: flat(1 - x * torch.arange(CLASSES).cos(), y),
    "offset": lambda x, y: flat((x + torch.arange(CLASSES, dtype=x.dtype).sin()[None]) * 2, y),
    "soft cap": lambda x, y: flat(torch.tanh(x / 0.7) * 0.7, y),
    "two caps": lambda x, y: flat(2 * (x.tanh().tanh() * 3).div(0.5), y),
    "a cap last": lambda x, y: flat(x.tanh().double(), y, label_smoothing=0.1),
    "too large for exp": lambda x, y: flat(x + torch.full((CLASSES,), 1e3, dtype=x.dtype), y),
    "classes ruled out": lambda x, y: flat(x + torch.arange(CLASSES).lt(9).double().log(), y.clamp(max=8)),
    "classes first": lambda x, y: functional.cross_entropy(x.transpose(1, 2), y, reduction="none"),
    "permuted": lambda x, y: functional.cross_entropy(x.permute(1, 2, 0), y.T),
    "masked": lambda x, y: functional.cross_entropy(x[y >= 0], y[y >= 0]),
    "one sequence": lambda x, y: functional.cross_entropy(x[1].unsqueeze(0).squeeze(0), y[1]),
    "another ignored label": lambda x, y: flat(x, y.clamp(min=0), ignore_index=0),
    "no rows": lambda x, y: functional.cross_entropy(x[y > CLASSES], y[y > CLASSES], reduction="sum"),
    "nothing counted": lambda x, y: flat(x, torch.full_like(y, -100)),
    "two losses": lambda x, y: flat(x, y) + flat(x * 0.5, y.roll(1), reduction="sum"),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_steps_leave_the_logits_uncomputed(name):
    wrapped = compare(Language(ROW_WISE[name]), train)
    assert was_split(wrapped)
    assert max(node.cost_ram for node in wrapped.graph.nodes) < 8 * CLASSES * SHAPE[1]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.T, None


def native(function):
    """What PyTorch 2.14 gives for `apply`, which no patch sees."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def changed_through_a_view(x, y):
    copied, view = x * 2, x.view(-1, CLASSES)
    x[..., 0] = -5
    x /= 3
    return flat(view, y) + flat(copied, y)


OTHER_USES = {
    "read first": lambda x, y: x.logsumexp(1).square().mean() + flat(x, y),
    "read after": lambda x, y: flat(x, y) + x.logsumexp(1).square().mean(),
    "in place": changed_through_a_view,
    "some classes": lambda x, y: functional.cross_entropy(
        x[..., :100].flatten(0, 1), y.flatten().clamp(max=99)
    ),
    "one class": lambda x, y: x[:, :, 0].sum() + x[None, 0, 1].sum(),
    "across rows": lambda x, y: functional.cross_entropy(x.view(-1, 2 * CLASSES), y.flatten()[::2]),
    "rows as classes": lambda x, y: functional.cross_entropy(
        x, torch.zeros(SHAPE[0], CLASSES, dtype=torch.long)
    ),
    "soft labels": lambda x, y: functional.cross_entropy(x.flatten(0, 1), torch.rand(160, CLASSES).double()),
    "a tensor's scale": lambda x, y: flat(x * torch.rand(40, CLASSES), y),
    "checkpoint": lambda x, y: checkpoint(flat, x, y, use_reentrant=False),
    "reciprocal": lambda x, y: flat(1 / (x * 0.01).exp(), y),
    "in a list": lambda x, y: flat(torch.cat([x, x])[:4], y),
    "custom function": lambda x, y: flat(Doubled.apply(x / 2), y),
    "unseen custom function": lambda x, y: flat(native(Doubled)(x / 2), y) + flat(x, y),
    "unseen custom product": lambda x, y: flat(
        x + native(Product)(x[..., :4].clone(), torch.rand(4, CLASSES).double()), y
    ),
}


@pytest.mark.filterwarnings("ignore:Language uses checkpointing")
@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_gives_eagers_result(name):
    compare(Language(OTHER_USES[name], bias=True), train)


class Adapted(nn.Module):
    """As under LoRA, whose second product has the shape of a head."""

    def __init__(self, scale):
        super().__init__()
        self.base, self.scale = nn.Linear(WIDTH, CLASSES).requires_grad_(False), scale
        self.down, self.up = nn.Linear(WIDTH, 2), nn.Linear(2, CLASSES)

    def forward(self, x):
        return (self.base(x) + self.scale(self.up(self.down(x)))).sum()


@pytest.mark.parametrize("scale", [lambda x: x * 0.5, lambda x: x * 0.5 / 3 * 2], ids=["once", "thrice"])
def test_a_product_that_is_computed_after_all_holds_no_more_than_eager(scale):
    model, x = Adapted(scale), torch.randn(256, WIDTH)
    wrapped = rt.wrap(copy.deepcopy(model), "1GiB", split=True, costs="estimate")
    ours, eagers = ([peak_of(lambda m=m: m(x).backward()) for _ in range(3)][-1] for m in (wrapped, model))
    assert ours < 1.05 * eagers
    assert_identical(gradients(wrapped), gradients(model))


@pytest.mark.parametrize("frozen", ["head", "body", "all but the head"])
def test_frozen_parts(frozen):
    model = Language(tied=frozen != "all but the head", bias=True)
    for part in [model.embed, model.body] if frozen == "all but the head" else [getattr(model, frozen)]:
        part.requires_grad_(False)
    assert was_split(compare(model, train))


@pytest.mark.parametrize("kind", ["autocast", "bfloat16"])
def test_low_precision_is_no_further_from_the_truth_than_eager(kind):
    truth, arguments = Language(lambda x, y: flat(x.float(), y), bias=True, dtype=torch.float32), batch()
    plain = copy.deepcopy(truth).to(torch.float32 if kind == "autocast" else torch.bfloat16)
    wrapped, errors = rt.wrap(copy.deepcopy(plain), "100%", split=True), []
    step(truth, arguments)
    for model in (wrapped, plain):
        with torch.autocast("cpu", enabled=kind == "autocast"):
            result = model(**arguments)
        result["loss"].backward()
        assert (result["loss"].dtype, result["logits"].dtype) == (torch.float32, torch.bfloat16)
        errors.append(
            sum((a - b).norm() / b.norm() for a, b in zip(gradients(model), gradients(truth), strict=True))
        )
    assert was_split(wrapped)
    assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("kind", ["autocast", "float16"])
def test_in_float16_the_loss_scale_saves_gradients_that_would_vanish(kind):
    """Most classes have a probability of 1e-8, which float16 rounds to zero unless it is scaled."""
    truth = Language(lambda x, y: flat(x.float(), y), tied=False, bias=True, dtype=torch.float32)
    truth.head.weight.data *= 0.1
    truth.head.bias.data[0] = 18.5
    arguments = {**batch(), "labels": torch.zeros(SHAPE, dtype=torch.long)}
    model = copy.deepcopy(truth).to(torch.float32 if kind == "autocast" else torch.float16)
    wrapped = rt.wrap(model, "100%", split=True)
    for each in (truth, wrapped):
        with torch.autocast("cpu", torch.float16, enabled=each is wrapped and kind == "autocast"):
            loss = each(**arguments)["loss"]
        (2**22 * loss).backward()
    assert was_split(wrapped)
    torch.testing.assert_close(model.head.bias.grad[1:].float(), truth.head.bias.grad[1:], rtol=0.02, atol=0)


@pytest.mark.parametrize("shape", [(CLASSES,), (40, CLASSES), (1, 1, 1, CLASSES), (40, 1), ()])
@pytest.mark.parametrize("scale", [None, 2])
def test_a_constant_added_to_logits_that_have_a_bias(shape, scale):
    offset = torch.randn(shape, dtype=torch.float64)
    model = Language(lambda x, y: flat((x if scale is None else x * scale) + offset, y), bias=True)
    wrapped = compare(model, train)
    assert was_split(wrapped) == (shape != (40, CLASSES))


def test_a_loss_outside_the_model_is_split_too():
    def script(model):
        arguments = batch()
        flat(model(arguments["tokens"]), arguments["labels"]).backward()

    model = Language()
    wrapped = compare(model, script)
    assert peak_of(lambda: script(wrapped)) < 0.3 * peak_of(lambda: script(model))


def test_a_wrapped_function_with_two_passes_and_a_graph_that_is_retained():
    model, twin, first, second = Language(), Language(), batch(), batch()
    twin.load_state_dict(model.state_dict())

    def both(model):
        return model(**first)["loss"] + model(**second)["loss"]

    wrapped = rt.wrap(both, "100%", split=True)
    for loss in (wrapped(model), both(twin)):
        loss.backward(retain_graph=True)
        loss.backward()
    assert was_split(wrapped)
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-12, atol=1e-12)


def test_logits_are_right_until_the_weights_change():
    model, arguments = Language(), batch()
    wrapped = rt.wrap(model, "100%", split=True)
    first, second = wrapped(**arguments), wrapped(**arguments)
    first["loss"].backward()
    assert (first["logits"].shape, first["logits"].dtype) == ((*SHAPE, CLASSES), torch.float64)
    assert_identical(first["logits"].detach(), model(**arguments)["logits"].detach())
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(ro.TraceError, match="before the optimizer's step"):
        second["logits"].argmax(-1)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: torch.optim.AdamW(m.parameters(), fused=True).step(),
        lambda m: m.head.weight.data[-1].add_(1),
    ],
    ids=["fused", "data"],
)
def test_a_change_that_moves_no_version_is_noticed(change):
    model = Language()
    result = rt.wrap(model, "100%", split=True)(**batch())
    result["loss"].backward()
    change(model)
    with pytest.raises(ro.TraceError, match="before the optimizer's step"):
        result["logits"].argmax(-1)


@pytest.mark.parametrize("changed", ["weight", "input"])
def test_a_change_between_the_head_and_its_loss_is_noticed(changed):
    model, seen = Language(), {}
    model.head.register_forward_pre_hook(
        lambda head, x: seen.update(weight=head.weight.data.numpy(), input=x[0].data.numpy())
    )
    model.loss = lambda x, y: (seen[changed][-1].fill(1), flat(x, y))[1]
    with pytest.raises(ro.TraceError, match="have changed since"):
        train(rt.wrap(model, "100%", split=True))


def test_probabilities_that_are_taken_before_the_optimizers_step_stay_right():
    model, tokens = Language(), batch()["tokens"]
    expected, found = model(tokens).sigmoid(), rt.wrap(model, "min")(tokens).sigmoid()
    model.head.weight.grad = torch.ones_like(model.head.weight)
    torch.optim.SGD(model.parameters(), 1).step()
    assert_identical(found, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loss_that_is_only_logged(mode):
    model, arguments = Language(lambda x, y: x.transpose(1, 2)), batch()
    results = [each(**arguments)["loss"] for each in (rt.wrap(model, "100%", split=True), model)]
    with mode():
        ours, eagers = (functional.cross_entropy(x, arguments["labels"]) for x in results)
    assert not ours.requires_grad
    torch.testing.assert_close(ours, eagers, rtol=1e-12, atol=0)


class Sharpened(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 3 * result if func in (functional.linear, functional.cross_entropy) else result


class Clipped(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.clamp(-1, 1) if func is torch.ops.aten.mm.default else result


@pytest.mark.parametrize("mode", [Sharpened, Clipped])
@pytest.mark.parametrize("loss", [flat, OTHER_USES["read first"]], ids=["alone", "read"])
def test_a_callers_mode_has_its_effect_once(mode, loss):
    def script(model):
        with mode():
            result = model(**batch())["loss"]
        result.backward()
        return result.detach()

    assert was_split(compare(Language(loss), script)) == (mode is Sharpened and loss is flat)


def test_a_dispatch_mode_round_the_backward_pass_alone_is_refused():
    loss = rt.wrap(Language(), "100%", split=True)(**batch())["loss"]
    with Clipped(), pytest.raises(ro.TraceError, match="Clipped would not see"):
        loss.backward()


def test_a_split_loss_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    model, store = Language(bias=True), torch.distributed.FileStore(str(tmp_path / "store"), 1)
    wrapped = rt.wrap(copy.deepcopy(model), "100%", split=True, costs="estimate")
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(wrapped)
        for arguments in (batch() for _ in range(3)):
            torch.testing.assert_close(step(parallel, arguments), step(model, arguments), rtol=0, atol=1e-12)
            torch.testing.assert_close(gradients(wrapped), gradients(model), rtol=0, atol=1e-12)
    finally:
        parallel = None  # as the group's last holder, it would wait for Gloo's threads and keep the GIL
        torch.distributed.destroy_process_group()
    assert was_split(wrapped)


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, logits: logits.grad_fn.register_prehook(print),
        lambda loss, logits: torch.autograd.grad(loss, [logits], allow_unused=True),
        lambda loss, logits: loss.backward(inputs=[logits]) or logits.grad,
    ],
    ids=["grad_fn", "grad", "inputs"],
)
def test_the_gradient_of_split_logits_is_refused_and_never_none(ask):
    result = rt.wrap(Language(), "100%", split=True)(**batch())
    with pytest.raises(ro.TraceError, match=r"logits .* get no gradient"):
        ask(result["loss"], result["logits"])


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_on_the_heads_node_is_called():
    model = Language()
    model.head.register_backward_hook(
        lambda _, gradients, __: tuple(x if x is None else 2 * x for x in gradients)
    )
    compare(model, train)


def test_what_a_split_loss_cannot_give_is_an_error():
    wrapped = rt.wrap(Language(), "100%", split=True)
    with pytest.raises(ro.TraceError, match=r"logits .* get no gradient"):
        wrapped(**batch())["logits"].retain_grad()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ro.BudgetWarning)
        with pytest.raises(ro.TraceError, match="second derivative"):
            torch.autograd.grad(wrapped(**batch())["loss"], list(wrapped.parameters()), create_graph=True)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        wrapped(torch.zeros(SHAPE, dtype=torch.long), torch.full(SHAPE, CLASSES))


SIZES = {
    "vocab_size": 4000,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
LANGUAGE_MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**DECODER, tie_word_embeddings=True)
    ),
    "gemma2": lambda: transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**DECODER)),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DECODER)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=4000, n_embd=32, n_layer=2, n_head=2, n_positions=128, use_cache=False
        )
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
}


def language_model(name="llama"):
    tokens = torch.randint(4000, (4, 128))
    return LANGUAGE_MODELS[name]().train(), {"input_ids": tokens, "labels": tokens.clone()}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_by_default_a_language_model_trains_in_less_than_its_logits(name):
    model, arguments = language_model(name)
    budget = resident_bytes(model, arguments) + 4 * 128 * 4000 * 4 // 2
    with warnings.catch_warnings():
        warnings.simplefilter("error", ro.BudgetWarning)
        wrapped = compare(
            model, lambda m: step(m, arguments), tolerance=2e-6, budget=budget, split=None, costs=None
        )
    assert measured_peak(wrapped, arguments) <= budget


def test_by_default_it_splits_only_where_it_must():
    model, arguments = language_model()
    fixed, eager = resident_bytes(model, arguments), measured_peak(model, arguments)
    for budget in (int(1.02 * eager), "100%"):
        assert not was_split(
            compare(model, lambda m: step(m, arguments), tolerance=0, budget=budget, split=None)
        )
    half = compare(model, lambda m: step(m, arguments), tolerance=2e-6, budget="50%", split=None)
    assert was_split(half)
    assert 0.3 * (eager - fixed) <= half.plan.budget - fixed <= 0.5 * (eager - fixed)


def test_a_tied_weight_has_one_gradient_at_the_end():
    model, arguments = language_model()
    wrapped, weight = rt.wrap(model, "min"), model.lm_head.weight
    for _ in range(2):
        step(wrapped, arguments)
    assert measured_peak(wrapped, arguments) - resident_bytes(model, arguments) < 2.9 * weight.nbytes


def test_a_budget_that_cannot_be_met_names_the_layers_and_the_option():
    model, arguments = language_model()
    with pytest.raises(
        ro.NoPlanError,
        match=r"(?s)results of lm_head +7.81 MiB.* Leaving out split=False would need about [2-5]\.\d+ MiB",
    ):
        rt.wrap(model, "8MiB", split=False, optimizer_in_backward=True)(**arguments)


def test_the_losss_own_tensors_are_called_logits():
    arguments, model = batch(), Language()
    budget = resident_bytes(model, arguments) + 8 * 160 * CLASSES
    with pytest.raises(ro.NoPlanError, match=r"\n  logits +[\d.]+ KiB"):
        rt.wrap(model, budget, split=False, optimizer_in_backward=True)(**arguments)


def test_logits_that_the_budget_cannot_hold_name_their_reader():
    arguments, model = batch(), Language(lambda x, y: -x.log_softmax(1)[..., 0].mean(), dtype=torch.float32)
    budget = resident_bytes(model, arguments) + 4 * 40 * CLASSES * 4 // 2
    with pytest.raises(ro.NoPlanError, match=r"`log_softmax` computes 312.50 KiB .* whole"):
        rt.wrap(model, budget)(**arguments)
    logits = rt.wrap(model, budget)(arguments["tokens"])
    with pytest.warns(ro.BudgetWarning, match=r"`argmax` computes 312.50 KiB of logits.* outside"):
        logits.argmax(1)


def test_a_trace_cannot_split():
    with pytest.raises(ro.OptionError, match="needs the tape"):
        rt.wrap(Language(), "50%", kwargs=batch(), split=True, reorder=True)


def stepping_in_hooks(model):
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())
    return model


def test_with_the_optimizer_in_the_backward_pass_no_gradient_is_kept():
    plain = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.GELU())))
    model, x = stepping_in_hooks(copy.deepcopy(plain)), torch.randn(128, 256)
    fixed = resident_bytes(stepping_in_hooks(plain), {"x": x})

    def peaks(each):
        return [fixed + peak_of(lambda: each(x).sum().backward()) for _ in range(3)]

    eager = peaks(plain)[0]
    budget = fixed + int(0.7 * (eager - fixed))
    with pytest.raises(ro.NoPlanError, match="optimizer_in_backward=True, would need about"):
        rt.wrap(model, budget, page_state=False)(x)
    wrapped = rt.wrap(model, budget, x, optimizer_in_backward=True)
    assert max(peaks(wrapped)) <= budget
    assert_identical(list(wrapped.parameters()), list(plain.parameters()))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(200, 64, padding_idx=0)  # so a step leaves its first bytes as they were
        self.body = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.Tanh())))

    def forward(self, tokens):
        return (self.body(self.embed(tokens).detach()) - self.embed(tokens.roll(1))).square().sum()


@pytest.mark.parametrize("reorder", [False, True], ids=["tape", "traced"])
def test_a_rerun_never_reads_a_weight_that_a_fused_optimizer_has_stepped(reorder):
    model, tokens = Target(), torch.randint(1, 200, (4096,))
    wrapped = rt.wrap(model, "60%", tokens, reorder=reorder, costs="estimate", time_limit=1)
    for _ in range(3):
        wrapped(tokens).backward()
    loss = wrapped(tokens)
    torch.optim.SGD(model.embed.parameters(), 0.1, fused=True).step()
    with pytest.raises((ro.TraceError, RuntimeError), match="modified by an inplace operation"):
        loss.backward()
