"""On the tape, a wrapped model computes what the plain one would, or raises."""

import copy
import ctypes
import itertools
import random
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import remat_opt as ro
from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import remat_opt.torch as rt
from tests.support.torch_checks import (
    WIDTH,
    Stack,
    assert_identical,
    batch,
    compare,
    gradients,
    is_on_tape,
    steps,
    train_step,
)

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
]
QUICK = {"gap": 0.05}


def _in_place_on_a_view(x, y):
    z = x * 2
    z[:, :4].mul_(y[:, 4:8].detach()).sigmoid_()
    return z


def _assigned(x, y):
    z = torch.zeros_like(x)
    z[::2] = y[1::2]
    z[1::2] += x[::2].tanh()
    return z


def _gates(x, y):
    first, second = (x + y).unsafe_chunk(2, 1)
    return torch.cat([first.sigmoid_(), second.tanh_()], 1)


def _written_by_numpy(x, y):
    z = x + y
    before = z.clone().sin()
    z.detach().numpy()[::3] = 0.25
    return before + z.cos()


def _complex(x, y):
    return (torch.complex(x, y).conj() * torch.complex(y, x)).conj().imag.sin()


def _out_argument(x, y):
    with torch.no_grad():
        z = torch.mul(x, 3, out=torch.empty(0))
        torch.add(z, y, out=z)
    return x * z.tanh()


PIECES = [
    lambda x, y: (x + y).relu_(),
    lambda x, y: (x * y).tanh(),
    lambda x, y: functional.dropout(x, 0.3) + y,
    lambda x, y: functional.layer_norm(x, (WIDTH,)).add_(y),
    lambda x, y: x.t().contiguous().softmax(0).t() - y,
    lambda x, y: x[torch.randperm(len(x))] * torch.rand_like(y),
    lambda x, y: x.masked_fill(y > 0, 0.5).sort(1).values,
    lambda x, y: x * y[y.sum(1) > y.sum(1).median()].mean(0),
    lambda x, y: x.double().sin().float() * y.detach().view(torch.int32).sign(),
    lambda x, y: functional.batch_norm(x, None, None, training=True) + y.data,
    lambda x, y: functional.rrelu(x, training=True) * y.mean().item(),
    lambda x, y: x * torch.empty(0).set_(y.detach().sin()),
    _in_place_on_a_view,
    _assigned,
    _gates,
    _written_by_numpy,
    _complex,
    _out_argument,
]


class Program(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.lines, self.layer, self.norm = lines, nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        recent = [self.layer(x)] * 2
        for piece, other in self.lines:
            hidden = PIECES[piece](recent[-1], recent[other])
            recent = [recent[-1], self.norm(self.layer(hidden))]
        return recent[-1].square().mean()


LINES = st.lists(st.tuples(st.integers(0, len(PIECES) - 1), st.integers(0, 1)), min_size=4, max_size=8)


@settings(max_examples=40)
@given(LINES, st.integers(0, len(PIECES) - 1), st.integers(0, 7), st.sampled_from(["75%", "90%"]))
def test_random_programs_that_change_on_the_way(lines, piece, at, budget):
    def script(model):
        history = []
        for number, rows in enumerate((256, 256, 240, 256, 256, 512)):
            if number == 3:
                model.lines = [(piece, 0) if i == at % len(lines) else line for i, line in enumerate(lines)]
            model.zero_grad()
            train_step(model, batch(rows))
            history.append(gradients(model))
        return history

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ro.BudgetWarning)
        try:
            compare(Program(lines), budget, script, gap=0.9, time_limit=1)
        except ro.NoPlanError:
            compare(Program(lines), "100%", script)


CHANGES = {
    "an attribute": lambda model: setattr(model, "scale", 0.25),
    "a number of another type": lambda model: setattr(model, "scale", True),
    "a tensor for a number": lambda model: setattr(model, "scale", torch.full((WIDTH,), 0.5)),
    "a function": lambda model: setattr(model, "action", lambda model, hidden: hidden.sin()),
    "a submodule": lambda model: model.layers.__setitem__(
        2, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    ),
    "the depth": lambda model: setattr(model, "depth", 6),
    "a hook": lambda model: model.layers[1].register_forward_hook(lambda module, args, y: y.mul_(3)),
    "a frozen layer": lambda model: model.layers[0].requires_grad_(False),
    "new weights": lambda model: setattr(model.layers[3].weight, "data", torch.randn(WIDTH, WIDTH) / 4),
    "a tied layer": lambda model: model.layers.__setitem__(5, model.layers[1]),
    "a parametrization": lambda model: nn.utils.parametrizations.orthogonal(model.layers[2]),
    "the older spectral norm": lambda model: nn.utils.spectral_norm(model.layers[2]),
    "the older weight norm": lambda model: nn.utils.weight_norm(model.layers[2]),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(change):
    def script(model):
        steps(2)(model)
        CHANGES[change](model)
        steps(1)(model)
        first = gradients(model)
        steps(2)(model)
        return first

    assert compare(Stack(), "55%", script, **QUICK).plan.overhead > 0


def test_the_models_python_runs_once_a_step():
    def action(model, hidden):
        model.calls += 1
        return hidden * random.random() + float(np.random.rand())

    def script(model):
        random.seed(0), np.random.seed(0)
        model.calls = 0
        steps()(model)
        return model.calls

    assert is_on_tape(compare(Stack(action), "50%", script, **QUICK))


@torch.library.custom_op("remat_opt_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor, source: str) -> torch.Tensor:
    draws = {"torch": lambda: torch.rand_like(x), "python": random.random, "counter": COUNTER.__next__}
    return x + draws[source]() % 3


COUNTER = itertools.count()
jitter.register_autograd(lambda context, gradient: (gradient, None))


@pytest.mark.parametrize("source", ["torch", "python"])
def test_a_custom_operation_that_draws_is_replayed(source):
    def script(model):
        random.seed(0)
        steps()(model)
        return random.random()

    wrapped = compare(Stack(lambda model, hidden: jitter(hidden, source), 16), "30%", script, **QUICK)
    assert any("jitter" in extra.node for extra in ro.explain(wrapped.graph, wrapped.plan).recomputed)


def test_a_custom_operation_with_state_raises_and_is_then_kept():
    wrapped = rt.wrap(Stack(lambda model, hidden: jitter(hidden, "counter"), 7), "85%", **QUICK)
    with pytest.raises(ro.TraceError, match=r"jitter.* gave another result"):
        train_step(wrapped, batch())
    train_step(wrapped, batch())
    assert not any("jitter" in extra.node for extra in ro.explain(wrapped.graph, wrapped.plan).recomputed)


class RawKernel(torch.autograd.Function):
    """As a Triton or C++ kernel does, it fills a buffer through its pointer."""

    @staticmethod
    def forward(context, x, start):
        result, wanted = start(x), (x * 2).contiguous()
        ctypes.memmove(result.data_ptr(), wanted.data_ptr(), wanted.nbytes)
        return result

    @staticmethod
    def backward(context, gradient):
        return gradient * 2, None


@pytest.mark.parametrize("start", [torch.empty_like, torch.zeros_like, torch.clone])
def test_a_kernel_that_writes_through_a_pointer(start):
    wrapped = compare(Stack(lambda model, hidden: RawKernel.apply(hidden, start)), "80%", steps(), **QUICK)
    assert wrapped.plan.overhead > 0


def test_a_backward_function_runs_only_when_autograd_calls_it():
    class Counted(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(context, gradient):
            Counted.calls += 1
            return gradient * context.saved_tensors[0].cos()

    wrapped = compare(Stack(lambda model, hidden: Counted.apply(hidden)), "45%", steps(4), **QUICK)
    assert Counted.calls == 2 * 4 * 8
    assert is_on_tape(wrapped)


def twice(model, x):
    loss = model(x)
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def in_two_parts(model, x):
    loss = model(x)
    loss.backward(inputs=[*model.layers[-1].parameters()], retain_graph=True)
    loss.backward(inputs=[*model.layers[0].parameters()])


def from_a_hooked_feature(model, x):
    features = []
    with model.layers[4].register_forward_hook(lambda module, args, y: features.append(y)):
        model(x)
    features[0].sum().backward()


def two_forwards(model, x):
    (model(x) + model(x + 1)).backward()


def crossed(model, x):
    first, second = model(x), model(x + 1)
    first.backward()
    second.backward()


def abandoned(model, x):
    model(x)
    train_step(model, x)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        train_step(model, x)


@pytest.mark.parametrize("warm_steps", [0, 2])
@pytest.mark.parametrize(
    "run", [twice, in_two_parts, from_a_hooked_feature, two_forwards, crossed, abandoned, under_autocast]
)
def test_other_ways_to_call_backward(run, warm_steps):
    compare(Stack(), "60%", lambda model: (steps(warm_steps)(model), steps(2, run)(model)), **QUICK)


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_second_forward_changes_what_the_first_read(normalise):
    def script(model):
        for layer in model.layers:
            normalise(layer)
        steps(run=two_forwards)(model)

    compare(Stack(), "50%", script, **QUICK)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_traced_recurrent_layer_keeps_its_dropout(kind):
    model, x, results = kind(4, 4, num_layers=2, dropout=0.5), torch.randn(3, 8, 4), []
    for each in (rt.wrap(copy.deepcopy(model), "100%", x, reorder=True), model):
        torch.manual_seed(1)
        result = each(x)[0]
        result.sum().backward()
        results.append([result, gradients(each)])
    torch.testing.assert_close(*results)


def penalised(model, x):
    score = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score + 1000 * slope.square().sum()


@pytest.mark.parametrize("budget", ["42%", "60%", "1GiB"])
def test_a_gradient_penalty_is_exact_and_says_that_it_is_not_covered(budget):
    def script(model):
        steps(2)(model)
        steps(1, lambda model, x: penalised(model, x).backward())(model)

    with pytest.warns(ro.BudgetWarning, match="create_graph"):
        compare(Stack(), budget, script, **QUICK)


def test_a_gradient_by_torch_func_is_traced():
    slope = torch.func.grad(lambda x: x.sin().sum())
    assert not is_on_tape(compare(Stack(lambda model, hidden: slope(hidden), 3), "100%", steps(2), **QUICK))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_an_operator_that_takes_a_function():
    def attend(model, hidden):
        heads = hidden.detach().view(8, 1, -1, WIDTH)
        return hidden + flex_attention(heads, heads, heads).view_as(hidden)

    assert is_on_tape(compare(Stack(attend, 3), "90%", steps(2), **QUICK))


def test_a_gradient_penalty_inside_a_wrapped_function():
    model, x = Stack(), batch()
    eager, wrapped = copy.deepcopy(model), rt.wrap(penalised, "70%", **QUICK)
    for _ in range(3):
        wrapped(model, x.clone()).backward()
        penalised(eager, x.clone()).backward()
    assert_identical(gradients(model), gradients(eager))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing(reentrant):
    model = Stack(lambda model, x: checkpoint(model.noisy, x, use_reentrant=reentrant))
    model.noisy = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())
    for budget in ("90%", "100%"):
        compare(model, budget, steps(), **QUICK)


class Unsaved(Stack):
    """Autograd saves neither its argument nor its second result."""

    def forward(self, x):
        early = self.layers[0](x + 1)
        return super().forward(early + 1), early


TAMPERING = {
    "a weight": lambda model, x, early: model.layers[1].weight.detach().add_(1),
    "a bias": lambda model, x, early: [layer.bias.detach().add_(1) for layer in model.layers],
    "a bias through .data": lambda model, x, early: [layer.bias.data.add_(1) for layer in model.layers],
    "an argument": lambda model, x, early: x.zero_(),
    "an argument through NumPy": lambda model, x, early: x.numpy().fill(0),
    "a result": lambda model, x, early: early.detach().zero_(),
}


@pytest.mark.parametrize("warm_steps", [0, 2])
@pytest.mark.parametrize("what", TAMPERING)
def test_a_change_before_backward_is_harmless_or_raises(what, warm_steps):
    def script(model):
        steps(warm_steps, lambda model, x: model(x)[0].backward())(model)
        model.zero_grad()
        loss, early = model(x := batch())
        TAMPERING[what](model, x, early)
        loss.backward()

    failure = None
    try:
        compare(Unsaved(), "55%", script, **QUICK)
    except RuntimeError as error:
        failure = error
    assert failure is not None or what != "a weight"
    assert failure is None or "modified by an inplace operation" in str(failure)


def test_a_result_that_is_changed_at_every_step():
    def run(model, x):
        loss, early = model(x)
        (loss + early.mul_(2).sum()).backward()

    compare(Unsaved(), "55%", steps(run=run), **QUICK)


def test_a_saved_tensor_changed_in_the_forward_pass_raises_as_in_eager():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train_step(rt.wrap(Stack(lambda model, hidden: hidden.exp().add_(1)), "60%", **QUICK), batch())


def test_a_buffer_changed_in_the_forward_pass_is_rerun_at_its_old_value():
    model = Stack(lambda model, hidden: hidden + model.total.add_(0.1))
    model.register_buffer("total", torch.zeros(WIDTH))
    assert is_on_tape(compare(model, "50%", steps(), **QUICK))


def test_sparse_gradients_and_an_unused_head():
    class Sparse(Stack):
        def forward(self, x):
            return super().forward(self.table(x.argmax(1))), self.unused(x)

    model = Sparse()
    model.table, model.unused = nn.Embedding(WIDTH, WIDTH, sparse=True), nn.Linear(WIDTH, 1)
    wrapped = compare(model, "60%", steps(run=lambda model, x: model(x)[0].backward()), **QUICK)
    assert wrapped.unused.weight.grad is None


@pytest.mark.parametrize("warm_steps", [0, 2])
def test_an_error_in_the_forward_pass_leaves_nothing_behind(warm_steps):
    def script(model):
        steps(warm_steps)(model)
        with model.layers[5].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(batch())
        assert torch._C._len_torch_dispatch_stack() == 0
        steps(2)(model)

    compare(Stack(), "50%", script, **QUICK)


@pytest.mark.parametrize("budget", ["60%", "1GiB"])
def test_compiled_inside_and_outside(budget):
    torch.compiler.reset()
    model = Stack()
    model.layers[2] = torch.compile(model.layers[2], backend="aot_eager")
    compare(model, budget, lambda each: steps()(torch.compile(each, backend="eager")), **QUICK)
