"""Any row-wise program is split and equals eager's, and one that mixes rows is never split."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional

import remat_opt.torch as rt
from remat_opt.torch.splitting import sizing
from tests.support.torch_checks import assert_like_eager, gradients
from tests.support.torch_devices import on_each_device
from tests.support.torch_models import peak_of, resident_bytes

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.errors.BudgetWarning"),
]

WIDTH, WIDE, SHAPE = 4, 1600, (3, 29)  # no chunk divides the rows
WIDE_BYTES = 8 * WIDE * SHAPE[0] * SHAPE[1]


class Program(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.body = nn.Linear(WIDTH, WIDTH), body
        self.head, self.other = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE, bias=False)
        self.down, self.norm = nn.Linear(WIDE, 2), nn.LayerNorm(WIDE)
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.double()

    def forward(self, x, labels):
        self.hidden, self.labels = self.first(x).tanh(), labels
        try:
            return self.body(self, self.head(self.hidden))
        finally:
            self.hidden = None

    def teacher(self):
        with torch.no_grad():
            return self.other(self.hidden.flip(0)).softmax(-1)


def chosen(m, x):
    return x.gather(-1, m.labels[..., None]).squeeze(-1)


def assigned(m, x):
    x[..., 3] = -9.0
    x[:, :, 7:11] = 1
    x[m.labels % 5 == 0] = 0.5
    x[x > 1.2] = 1.2
    return x


# Each keeps the shape.
STEPS = {
    "tanh": lambda m, x: torch.tanh(x / 3) * 3,
    "gelu": lambda m, x: functional.gelu(x, approximate="tanh"),
    "a learned scale": lambda m, x: x * m.scale.exp(),
    "a scale for each row": lambda m, x: x * m.hidden.sum(-1, keepdim=True),
    "a gate": lambda m, x: x * m.other(m.hidden).sigmoid(),
    "softmax": lambda m, x: x.softmax(-1) * 50,
    "log_softmax": lambda m, x: functional.log_softmax(x, dim=2),
    "centred": lambda m, x: x - x.logsumexp(-1).unsqueeze(-1),
    "less the top": lambda m, x: x - x.max(-1, keepdim=True).values,
    "standardised": lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1).sqrt()[..., None] + 1),
    "layer norm": lambda m, x: m.norm(x),
    "rms norm": lambda m, x: functional.rms_norm(x, [WIDE], m.norm.weight),
    "unit length": lambda m, x: functional.normalize(x, dim=-1),
    "masked": lambda m, x: x.masked_fill(torch.arange(WIDE) % 7 == 0, -2.0),
    "where": lambda m, x: torch.where(m.labels[..., None] % 2 == 0, x, 0.5 * x),
    "in place": lambda m, x: x.clone().mul_(0.9).add_(m.other(m.hidden)),
    "halves swapped": lambda m, x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "a running sum": lambda m, x: x.cumsum(-1) / 40,
    "flat and back": lambda m, x: x.reshape(-1, WIDE).view(*SHAPE, WIDE),
    "columns first": lambda m, x: x.transpose(1, 2).softmax(1).permute(0, 2, 1) * 9,
    "rows turned": lambda m, x: x.transpose(0, 1).sin().movedim(1, 0),
    "rows picked": lambda m, x: x[torch.tensor([2, 2, 0])],
    "part detached": lambda m, x: x + x.detach().cos(),
    "logsigmoid": lambda m, x: functional.logsigmoid(x),
    "assigned": lambda m, x: assigned(m, x * 1),
    "checked": lambda m, x: x if not x.isnan().any() and x.detach().max() < 1e30 else None,
    "single precision": lambda m, x: x + x.detach().float().double(),
}
ENDINGS = {
    "cross entropy": lambda m, x: functional.cross_entropy(x.flatten(0, 1), m.labels.flatten()),
    "soft labels": lambda m, x: functional.cross_entropy(x.flatten(0, 1), m.teacher().flatten(0, 1)),
    "chosen": lambda m, x: functional.logsigmoid(chosen(m, x.log_softmax(-1)).sum(1).diff() / 9).mean(),
    "indexed": lambda m, x: x.flatten(0, 1)[torch.arange(m.labels.numel()), -m.labels.flatten()].exp().mean(),
    "entropy": lambda m, x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)[:, 1:].mean(),
    "kl": lambda m, x: functional.kl_div(x.log_softmax(-1), m.teacher(), reduction="batchmean"),
    "squares": lambda m, x: functional.mse_loss(x, m.teacher()),
    "binary": lambda m, x: functional.binary_cross_entropy_with_logits(x, m.teacher(), reduction="sum") / 999,
    "accuracy": lambda m, x: (x.argmax(-1) == m.labels).double().mean() + 2 * x.square().mean(),
    # Any use of `torch.compile` in the process turns the default for validation off.
    "distributions": lambda m, x: kl_divergence(
        Categorical(probs=m.teacher(), validate_args=True), Categorical(logits=x, validate_args=True)
    ).mean(),
    "top": lambda m, x: x.topk(3).values.prod(-1).tanh().sum(),
    "norm": lambda m, x: x.norm(dim=-1).std(),
    "a product": lambda m, x: (m.down(x) * m.hidden[..., :2]).sum(0).square().mean(),
    "one column": lambda m, x: (x * 2)[..., 5].cumsum(1).square().mean(),
    "each sequence": lambda m, x: torch.stack([row.logsumexp(-1) for row in x]).var(),
}
MIXING = {
    "softmax": lambda m, x: x.softmax(1),
    "centred": lambda m, x: x - x.mean(0),
    "a running sum": lambda m, x: x.cumsum(1),
    "batch norm": lambda m, x: functional.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x),
    "layer norm": lambda m, x: functional.layer_norm(x, x.shape[1:]),
    "the top of all": lambda m, x: x / x.abs().max(),
    "rolled": lambda m, x: x.flatten().roll(1).view_as(x),
    "other rows": lambda m, x: x.view(SHAPE[0], WIDE, SHAPE[1]).transpose(1, 2),
    "attention": lambda m, x: (m.hidden @ m.hidden.mT).softmax(-1) @ x,
    "dropout": lambda m, x: functional.dropout(x, 0.3),
}


def splits_of(wrapped):
    return sum("remat_opt.split_" in node.extra.get("op", "") for node in wrapped.graph.operations)


def batch(shape=SHAPE):
    return torch.randn(*shape, WIDTH, dtype=torch.float64), torch.randint(WIDE, shape)


def train(model, arguments=None):
    model.zero_grad()
    loss = model(*arguments or batch())
    (3 * loss).backward()
    return loss.detach(), copy.deepcopy(gradients(model))


def compare(body, steps=2):
    model = Program(body)
    wrapped = rt.wrap(copy.deepcopy(model), "min", costs="estimate", time_limit=0.02)
    return assert_like_eager(wrapped, model, train, steps=steps, rtol=1e-9, atol=1e-11)


def chained(*functions):
    def body(m, x):
        for function in functions:
            x = function(m, x)
        return x

    return body


def is_split(wrapped):
    return splits_of(wrapped) and max(node.cost_ram for node in wrapped.graph.nodes) < WIDE_BYTES / 2


@pytest.mark.parametrize("name", STEPS)
def test_each_step(name):
    assert is_split(compare(chained(STEPS[name], ENDINGS["cross entropy"])))


@pytest.mark.parametrize("name", ENDINGS)
def test_each_ending(name):
    wrapped = compare(ENDINGS[name])
    assert is_split(wrapped)
    assert splits_of(wrapped) == (3 if name == "distributions" else 1)  # they check their arguments first


_steps = st.lists(st.sampled_from(sorted(STEPS)), max_size=4)
_endings = st.lists(st.sampled_from(sorted(ENDINGS)), min_size=1, max_size=2)


def program(steps, endings):
    return chained(*steps, lambda m, x: sum(ENDINGS[name](m, x) for name in endings))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(_steps, _endings)
def test_a_random_row_wise_program_is_split(steps, endings):
    torch.manual_seed(0)
    assert is_split(compare(program([STEPS[name] for name in steps], endings)))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(MIXING)), _steps, _endings)
def test_a_step_that_mixes_rows_is_never_split(mixing, steps, endings):
    torch.manual_seed(0)
    wrapped = compare(program([*(STEPS[name] for name in steps), MIXING[mixing]], endings))
    assert max(node.cost_ram for node in wrapped.graph.nodes) >= WIDE_BYTES


def test_a_contrastive_loss_in_both_directions():
    def loss(m, _):
        left, right = m.hidden.flatten(0, 1), m.first(m.hidden).flatten(0, 1)
        similar, labels = m.scale * (left @ right.T), torch.arange(len(left))
        return functional.cross_entropy(similar.T, labels) - similar.log_softmax(1).diag().mean()

    wrapped = compare(loss)
    assert splits_of(wrapped) == 1
    assert max(node.cost_ram for node in wrapped.graph.nodes) < 8 * (SHAPE[0] * SHAPE[1]) ** 2


def test_narrow_results_share_memory_and_take_hooks_as_in_eager():
    def loss(m, x):
        total = x.logsumexp(-1)
        flat, top = total.view(-1), x.amax(-1)
        top.register_hook(lambda gradient: 2 * gradient)
        assert type(top) is torch.Tensor
        scaled = flat * 1
        part = scaled[5:]
        part.mul_(3)
        return scaled.square().mean() + (total * top).mean()

    assert is_split(compare(loss))


def test_the_gradient_of_a_value_inside_a_split_is_refused():
    def loss(m, x):
        total = x.logsumexp(-1)
        result = (x - total[..., None]).amax(-1).std()
        total.retain_grad()
        return result

    with pytest.raises(ro.TraceError, match="get no gradient"):
        compare(loss)


def test_each_of_several_losses_can_be_differentiated():
    def losses(m, x):
        first, second = ENDINGS["cross entropy"](m, x), x.square().mean()
        return first, second, first + second / 2

    model, arguments = Program(losses), batch()
    wrapped = rt.wrap(copy.deepcopy(model), "min", costs="estimate")
    for weights in ([0, 0, 1], [1, 0, 0], [1, 2, 3]):
        for each in (wrapped, model):
            each.zero_grad()
            sum(w * x for w, x in zip(weights, each(*arguments), strict=True) if w).backward()
        torch.testing.assert_close(gradients(wrapped), gradients(model), rtol=1e-10, atol=1e-12)
    assert splits_of(wrapped) == 1


def test_a_temperature_that_changes_needs_no_new_plan():
    model = Program(lambda m, x: ENDINGS["chosen"](m, x / m.temperature))
    wrapped, plans = rt.wrap(copy.deepcopy(model), "min"), []
    for temperature in (0.5, 0.6, 0.7):
        model.temperature = wrapped.temperature = temperature
        arguments = batch()
        torch.testing.assert_close(train(wrapped, arguments), train(model, arguments))
        plans.append(wrapped.graph)
    assert plans[1] is plans[2]


@pytest.mark.parametrize("copies", [0.5, 1.2, 2.2])
@pytest.mark.parametrize("way", ["block", "two wrappers"])
def test_a_teacher_that_runs_first_and_by_itself(way, copies):
    student, teacher = (nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4000)) for _ in range(2))
    plain, x = copy.deepcopy(student), torch.randn(1024, 16)
    room = int(copies * 4 * 1024 * 4000)
    budget = 2 * resident_bytes(student, {"x": x}) + room

    def distil(student, teacher):
        with torch.no_grad():
            target = teacher(x)
        loss = functional.kl_div(student(x).log_softmax(-1), target.softmax(-1), reduction="batchmean")
        loss.backward()

    distil(plain, teacher)
    if way == "block":
        peak = peak_of(rt.budget(budget)(lambda: distil(student, teacher)))
    else:
        peak = peak_of(lambda: distil(rt.wrap(student, budget), rt.wrap(teacher, budget)))
    assert peak <= room
    torch.testing.assert_close(gradients(student), gradients(plain), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("change", ["nothing", "optimizer", "load_state_dict", "data"])
def test_logits_from_evaluation_that_fit_only_once(change):
    model, x, labels = nn.Linear(16, 4000), torch.randn(512, 16), torch.randint(4000, (512,))
    room, other = int(1.3 * 4 * 512 * 4000), nn.Linear(16, 4000)
    wrapped, losses = rt.wrap(model, resident_bytes(model, {"x": x}) + room), []
    with torch.no_grad():
        assert peak_of(lambda: losses.append(functional.cross_entropy(wrapped(x), labels))) <= room
        expected, logits = model(x), wrapped(x)
    if change == "optimizer":
        model.bias.grad = torch.ones(4000)
        torch.optim.SGD([model.bias], 1, fused=True).step()
    elif change == "load_state_dict":
        model.load_state_dict(other.state_dict())
    elif change == "data":
        model.weight.data.mul_(2)
    assert torch.equal(logits, expected)
    torch.testing.assert_close(losses[0], functional.cross_entropy(expected, labels))


def test_a_buffer_that_the_loss_has_read_can_be_updated_from_the_logits():
    def loss(m, x):
        centre = torch.ones(WIDE, dtype=torch.float64)
        shifted = x - centre
        result = shifted.logsumexp(-1).std()
        with torch.no_grad():
            centre.mul_(0.5).add_(x.mean((0, 1)))
        return result * centre.mean()

    compare(loss)


def test_an_error_names_a_custom_function_that_takes_most_of_the_memory():
    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.zeros(2**20).sum()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    model = nn.Linear(4, 4)
    with pytest.raises(ro.NoPlanError, match=r"Hungry alone takes 4\.\d+ MiB of temporaries"):
        rt.wrap(lambda x: Hungry.apply(model(x)).sum(), "1MiB")(torch.randn(8, 4))


@pytest.mark.parametrize("is_input_trained", [False, True])
def test_adapters_on_quantised_layers(is_input_trained):
    need_module("bitsandbytes")
    need_module("peft")
    import bitsandbytes
    import peft

    def make():
        torch.manual_seed(0)
        layers = (
            bitsandbytes.nn.Linear4bit(*x, compute_dtype=torch.float32) for x in [(64, 2048), (2048, 64)]
        )
        model = nn.Sequential(nn.Linear(64, 64), next(layers), nn.GELU(), next(layers)).to("cpu")
        model.is_loaded_in_4bit = True
        return peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules=["1", "3"], init_lora_weights=False)
        )

    plain, model, x = make(), make(), torch.randn(4096, 64, requires_grad=is_input_trained)
    room = 4 * 4096 * 2048 // 2
    wrapped = rt.wrap(model, resident_bytes(model, {"x": x}) + room)
    plain(x).square().mean().backward()
    for _ in range(2):
        model.zero_grad()
        assert peak_of(lambda: wrapped(x).square().mean().backward()) <= room
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-6)


def test_a_weight_that_only_a_metric_reads_gets_no_gradient():
    def loss(m, x):
        agreement = (x.argmax(-1) == m.other(m.hidden).argmax(-1)).double().mean()
        return ENDINGS["cross entropy"](m, x) + agreement

    wrapped = compare(loss)
    assert is_split(wrapped)
    assert wrapped.other.weight.grad is None


def test_complex_values_keep_their_gradient():
    compare(lambda m, x: torch.polar(x.sigmoid(), x).real.sum(-1).std())


def test_a_forward_pass_that_runs_again_finds_its_attributes_and_arguments_as_they_were():
    class Counting(nn.Sequential):
        def forward(self, batch, cache):
            self.calls, runs[:] = self.calls + 1, [*runs, 1]
            self.seen.append(self.calls)
            cache.layers.append(self.calls)
            return super().forward(batch.pop("x") * self.calls).sum()

    model, runs = Counting(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8)), []
    model.calls, model.seen, cache = 0, [], SimpleNamespace(layers=[])
    rt.wrap(model, "30%")({"x": torch.randn(2048, 8)}, cache).backward()
    assert (len(runs), model.calls, model.seen, cache.layers) == (2, 1, [1], [1])


def test_the_planner_splits_only_the_widest_layer_if_that_is_enough():
    def block(inner):
        return nn.Sequential(nn.Linear(32, inner), nn.GELU(), nn.Linear(inner, 32))

    wrapped = rt.wrap(nn.Sequential(block(256), block(4096), block(256)), "30%")
    wrapped(torch.randn(2048, 32)).sum().backward()
    assert [
        x.extra["layer"] for x in wrapped.graph.operations if "remat_opt.split_" in x.extra.get("op", "")
    ] == ["1.2"]


@on_each_device
@pytest.mark.parametrize("ending", ["kl", "chosen", "accuracy"])
def test_a_known_split_step_never_waits_for_the_device(ending, device):
    """On the CPU, no operator may be among those that would wait."""
    wrapped = rt.wrap(Program(ENDINGS[ending]).to(device), "min")
    arguments = [x.to(device) for x in batch()]
    for _ in range(2):
        train(wrapped, arguments)
    wrapped.zero_grad()
    with ExitStack() as stack:
        if device == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")
        profiler = stack.enter_context(
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        )
        wrapped(*arguments).backward()
    assert splits_of(wrapped)
    assert not {"aten::item", "aten::nonzero"} & {event.name for event in profiler.events()}


def test_chunks_are_larger_where_small_ones_are_slow(monkeypatch):
    """As on a GPU, where launches set the time of a small chunk."""

    def workspace(launch):
        def measured(*arguments):
            return real(*arguments)._replace(seconds=1e-5 * arguments[2], launch=launch)

        monkeypatch.setattr(sizing, "_measured", measured)
        wrapped = rt.wrap(Program(ENDINGS["cross entropy"]), "1GiB", batch((8, 64)), split=True)
        return max(
            x.workspace for x in wrapped.graph.operations if "remat_opt.split_" in x.extra.get("op", "")
        )

    real = sizing._measured
    assert workspace(launch=1.0) > 4 * workspace(launch=0.0)
