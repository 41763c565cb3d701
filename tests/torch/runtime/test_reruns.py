"""A rerun gives what the first run gave, or it does not happen."""

import collections
import contextlib
import ctypes
import itertools

import numpy as np
import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import remat_opt as ro
import remat_opt.torch as rt
from remat_opt.torch import devices
from remat_opt.torch.generators import Seeds
from remat_opt.torch.private.operators import operator_of
from remat_opt.torch.seals import Seal
from remat_opt.torch.tape import catalog, follower, scribe
from remat_opt.torch.tensors import Layout
from tests.support.torch_checks import assert_identical, gradients
from tests.support.torch_devices import (
    QUICK,
    WIDTH,
    Layers,
    like_eager,
    needs_gpu,
    on_each_device,
    plain_step,
    reruns,
    rows,
    true_peak,
)

pytestmark = pytest.mark.usefixtures("seeded_torch")


def halve_unseen(x):
    """As a kernel does through a pointer: no version counter and no function mode sees it."""
    with torch._C.DisableTorchFunction():
        if x.is_cpu:
            np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))[-1:] *= 0.5
        else:
            x.data.view(-1)[-1:].mul_(0.5)
    return x


@on_each_device
@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.filterwarnings("ignore::remat_opt.BudgetWarning")
def test_a_kernel_writes_to_an_activation(device, first_step):
    is_on = [False]

    def step(model, x, number):
        is_on[0] = number >= first_step
        model(x).backward()

    like_eager(Layers(lambda _, y: (halve_unseen(y) if is_on[0] else y).cos()), device, "75%", step, steps=6)


@on_each_device
def test_a_kernel_updates_a_buffer_that_was_read(device):
    """The first such step may be refused. From then on the buffer is copied."""

    def action(block, y):
        result = (y @ block.shift).cos()
        halve_unseen(block.shift)
        return result

    model, x = Layers(action).to(device), rows(device)
    wrapped = rt.wrap(model, "50%", **QUICK)
    with contextlib.suppress(ro.TraceError):
        for _ in range(2):
            wrapped(x).backward()
    for _ in range(3):
        state, found = {name: y.clone() for name, y in model.state_dict().items()}, []
        for each in (wrapped, model):
            model.load_state_dict(state)
            model.zero_grad()
            each(x).backward()
            found.append(gradients(model))
        assert_identical(*found)
    assert reruns(wrapped)


@on_each_device
@pytest.mark.parametrize("warm_steps", [0, 2])
@pytest.mark.parametrize("target", ["input", "bias"])
def test_a_write_to_the_last_byte_before_the_backward_pass(device, warm_steps, target):
    model, x = Layers().to(device), rows(device)
    wrapped = rt.wrap(model, "min", **QUICK)
    for _ in range(warm_steps):
        wrapped(x).backward()
    assert "blocks.0/addmm" in reruns(wrapped) if warm_steps else wrapped.plan is None
    loss = wrapped(x)
    halve_unseen(x if target == "input" else model.blocks[0].bias)
    with pytest.raises(ro.TraceError, match="modified"):
        loss.backward()


def test_memory_that_numpy_refills_is_copied():
    array = np.zeros((512, WIDTH), "f4")
    shared, numbers = torch.from_numpy(array), itertools.count()

    def action(block, y):
        array[-1] = next(numbers) % 8
        return (y + shared).cos().cos()

    assert reruns(like_eager(Layers(action), "cpu", "70%"))


@pytest.mark.parametrize(
    ("name", "args", "races"),
    [
        ("index_add_", [], True),
        ("scatter_add", [], True),
        ("cumsum", [torch.zeros(1)], True),
        ("cumsum", [torch.zeros(1, dtype=torch.int64)], False),
        ("gather", [], False),
    ],
)
def test_kernels_that_sum_by_atomics_are_known(name, args, races):
    operator = operator_of(getattr(torch.ops.aten, name).default)
    assert operator.races(args, {}, on_accelerator=True) == races
    assert not operator.races(args, {}, on_accelerator=False)


_noise = np.random.default_rng(0)


@torch.library.custom_op("reruns::racing_sum", mutates_args=())
def racing_sum(x: torch.Tensor) -> torch.Tensor:
    """Its rounding differs from run to run."""
    return x.view(-1, 64, WIDTH).sum(0) * (1 + 1e-3 * _noise.normal())


@on_each_device
@pytest.mark.parametrize("kernel", ["custom", "index_put", "index_add"])
def test_a_sum_by_atomics_is_kept(device, kernel):
    weight, seen = torch.ones(64, WIDTH, device=device, requires_grad=True), []
    layers, x = Layers().to(device), rows(device)
    index = torch.arange(len(x), device=device) % 64

    def loss(x):
        if kernel == "custom":
            total = racing_sum(x)
        elif kernel == "index_put":
            total = x.new_zeros(64, WIDTH).index_put_((index,), x, accumulate=True)
        else:
            total = x.new_zeros(64, WIDTH).index_add_(0, index, x)
        seen[:] = [total.tolist()]
        return (total * weight).sum() + layers(x)

    wrapped = rt.wrap(loss, "min", **QUICK)
    for _ in range(3):
        weight.grad = None
        wrapped(x).backward()
        assert [weight.grad.tolist()] == seen
    if device == "cuda" or kernel != "index_add":
        assert not any(name in node for node in reruns(wrapped) for name in ("racing", "index_"))


@on_each_device
def test_switches_that_are_set_inside_the_forward_pass(device):
    def action(block, y):
        with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            torch.set_float32_matmul_precision("highest")
            heads = (y @ block.shift).view(-1, 1, 4, WIDTH)
            y = functional.scaled_dot_product_attention(heads, heads, heads).view_as(y)
            torch.set_float32_matmul_precision("medium")
        return y

    try:
        assert reruns(like_eager(Layers(action, 4), device))
    finally:
        torch.set_float32_matmul_precision("highest")


class DoubledSines(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(2 * args[0]) if func is torch.Tensor.sin else func(*args, **kwargs or {})


class RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.bfloat16().float() if func is torch.ops.aten.addmm.default else result


@on_each_device
@pytest.mark.parametrize("mode", [DoubledSines, RoundedProducts])
@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.filterwarnings("ignore::remat_opt.BudgetWarning")
def test_a_callers_mode_round_the_forward_pass(device, mode, first_step):
    def step(model, x, number):
        with mode() if number >= first_step else contextlib.nullcontext():
            loss = model(x)
        loss.backward()

    assert reruns(like_eager(Layers(), device, "60%", step))


@on_each_device
def test_dropout_inside_a_recurrent_layer(device):
    class Recurrent(Layers):
        def __init__(self):
            super().__init__(lambda _, y: functional.dropout(y, 0.1))
            self.lstm = nn.LSTM(WIDTH, 2, 2, dropout=0.3)

        def forward(self, x):
            return super().forward(x) * self.lstm(x[:64].view(4, 16, WIDTH))[0].sum()

    assert any(
        "bernoulli" in node or "dropout" in node for node in reruns(like_eager(Recurrent(), device, "min"))
    )


def test_a_cuda_generator_is_swapped_and_never_set(monkeypatch):
    """Setting its state would reseed cuDNN's dropout."""

    class Generator:
        device, state = torch.device("cuda"), torch.Generator()

        def clone_state(self):
            return self.state.clone_state()

        def graphsafe_get_state(self):
            return self.state

        def graphsafe_set_state(self, state):
            self.state = state

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    generator = Generator()
    seeds, state = Seeds(generator.device, generator), generator.state
    first = torch.rand(3, generator=state)
    with seeds.replayed():
        assert torch.equal(torch.rand(3, generator=generator.state), first)
    assert generator.state is state


@on_each_device
def test_what_another_stream_makes_is_kept(device, monkeypatch):
    current = ["main"]

    @contextlib.contextmanager
    def aside():
        if device == "cuda":
            side.wait_stream(main := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(10**7)
                yield
            main.wait_stream(side)
        else:
            current[0] = "side"
            yield
            current[0] = "main"

    def action(block, y):
        with aside():
            other = y.detach().exp()
        return (y * other).cos().cos().cos()

    monkeypatch.setattr(devices, "_streams", collections.defaultdict(set))
    side = torch.cuda.Stream() if device == "cuda" else None
    for module in (scribe, follower) if device == "cpu" else ():
        monkeypatch.setattr(module, "stream_reader", lambda device: lambda: current[0])
    found = reruns(like_eager(Layers(action), device, "min"))
    assert found
    assert not any("exp" in node or "addmm" in node for node in found)


@on_each_device
def test_host_tensors_and_a_step_that_leaves_its_plan(device):
    def action(block, y):
        host = y.detach()[-1].to("cpu", non_blocking=True, copy=True)
        if device == "cuda":
            torch.cuda.synchronize()  # the user's wait, which a rerun would not repeat
        return y * (torch.rand(()) + 0.5) * host.sigmoid().to(device)

    step = lambda model, x, number: model(x).backward(retain_graph=number == 3)  # noqa: E731
    assert reruns(like_eager(Layers(action), device, "60%", step, steps=5))


@on_each_device
def test_a_gradient_penalty_stays_on_the_recorders_thread(device):
    threaded = []

    class Penalised(Layers):
        def forward(self, x):
            score = super().forward(x.requires_grad_())
            threaded.append(torch.autograd.is_multithreading_enabled())
            return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()

    model, x = Penalised().to(device), rows(device)
    expected = torch.autograd.grad(model(x.clone()), [*model.parameters()])
    wrapped = rt.wrap(model, "75%", **QUICK)
    for _ in range(3):
        assert true_peak(wrapped, x.clone()) <= wrapped.plan.budget
        torch.testing.assert_close(gradients(model), [*expected], rtol=1e-3, atol=1e-3)
    assert threaded == [True, False, False, False]


def test_gelu_is_rerun_on_the_library_that_it_first_ran_on():
    def action(_, y):
        with torch.backends.mkldnn.flags(enabled=False):
            return functional.gelu(y)

    like_eager(Layers(action), "cpu", "50%")


def test_a_callers_saved_tensor_hooks_have_their_effect():
    def step(model, x, _):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            loss = model(x)
        loss.backward()

    with pytest.warns(ro.BudgetWarning, match="saved-tensor hooks"):
        like_eager(Layers(), "cpu", "1GiB", step)


def attending(is_changed, y):
    with sdpa_kernel(SDPBackend.MATH if is_changed else SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(*[y.view(8, 1, -1, WIDTH)] * 3).view_as(y)


@pytest.mark.parametrize(
    "action", [attending, lambda is_changed, y: y + y[y > (-9 if is_changed else 1)].sin().mean()]
)
@pytest.mark.filterwarnings("error::remat_opt.BudgetWarning")
def test_a_call_that_comes_to_need_more_on_the_same_shapes_keeps_the_budget(action):
    is_changed = [True]
    model, x = Layers(lambda _, y: action(is_changed[0], y)), rows("cpu")
    budget = int(0.75 * true_peak(model, x))
    wrapped = rt.wrap(model, budget, **QUICK)
    for is_changed[0] in (False, False, True, True):
        assert true_peak(wrapped, x) <= budget


@on_each_device
def test_indices_are_never_made_up(device, monkeypatch, tmp_path):
    """A pivot of zero ends a CUDA context."""

    def made_up(layout, real=Layout.made_up):
        integers.append(not layout.dtype.is_floating_point)
        return real(layout)

    def action(block, y):
        return torch.linalg.solve(block.weight + 2 * torch.eye(WIDTH, device=device), y.T).T

    integers = []
    monkeypatch.setenv("REMAT_OPT_CACHE", str(tmp_path))
    monkeypatch.setattr(Layout, "made_up", made_up)
    like_eager(Layers(action, 4), device, "75%", steps=2)
    assert integers
    assert not any(integers)


class Fused(torch.autograd.Function):
    """Like a fused kernel: it saves values of its own, and leaves a small result unwritten."""

    @staticmethod
    def forward(context, x):
        slope = 1 - x.tanh().square()
        unwritten = torch.tensor(_noise.integers(2**62, size=2), device=x.device)
        context.save_for_backward(slope, unwritten)
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


class InPlace(torch.autograd.Function):
    """It writes to its argument and to what it saved, and declares neither."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(halve_unseen(x))
        return x.square()

    @staticmethod
    def backward(context, gradient):
        return gradient * halve_unseen(context.saved_tensors[0])


@on_each_device
@pytest.mark.parametrize("kind", ["function", "in place", "compiled"])
def test_custom_kernels_are_rerun_whole(device, kind):
    torch.compiler.reset()
    compiled = torch.compile(lambda y: y.cos().exp().tanh(), backend="aot_eager")
    kernel = {"function": Fused.apply, "in place": InPlace.apply, "compiled": compiled}[kind]
    model, x = Layers(lambda _, y: kernel(y), 12), rows(device)
    wrapped = like_eager(model, device, "45%")
    assert any(name in node for node in reruns(wrapped) for name in ("Fused", "InPlace", "Compiled"))
    assert true_peak(wrapped, x) <= wrapped.plan.budget


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(context, x, is_on):
        if is_on[0]:
            x.clamp_(-0.5, 0.5)
        if any(is_on):
            context.mark_dirty(x)
        return x if any(is_on) else x + 0

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class Noise(torch.autograd.Function):
    @staticmethod
    def forward(context, x, is_on):
        return x + torch.randn_like(x) if is_on[0] else x + 0

    @staticmethod
    def backward(context, gradient):
        return gradient, None


def in_half(product, *tensors):
    with torch.autocast(tensors[0].device.type, torch.bfloat16):
        return product(*(x.view(-1, 1, WIDTH, WIDTH) for x in tensors)).float().view_as(tensors[0]) / 8


def self_then_cross_attention(y, is_late):
    other, attend = y.cos(), functional.scaled_dot_product_attention
    return in_half(attend, y, y, y) + in_half(attend, y, other, other)


def another_operand_is_detached(y, is_late):
    a, b = y.tanh(), y.cos()
    return in_half(torch.matmul, *((a.detach(), b) if is_late else (a, b.detach())))


def an_index_that_numpy_refills(y, is_late):
    order = np.roll(np.arange(len(y)), 1)
    result = y.detach()[order if is_late else torch.tensor(order)].cos() * y
    order[:] = 0
    return result


LATER = {
    "a write": lambda y, is_late: Clip.apply(y * 3, (is_late,)),
    "a write that was always declared": lambda y, is_late: Clip.apply(y * 3, (is_late, True)),
    "noise": lambda y, is_late: Noise.apply(y, (is_late,)),
    "dropout that drew nothing": lambda y, is_late: functional.dropout(y, 0.5 if is_late else 1.0),
    "dropout of an integer": lambda y, is_late: functional.dropout(y, 0.5 if is_late else 0),
    "two results": lambda y, is_late: y / (y.detach().max(0)[0] if is_late else y.detach().max()),
    **{x.__name__: x for x in (self_then_cross_attention, another_operand_is_detached)},
    "NumPy's index": an_index_that_numpy_refills,
}


@on_each_device
@pytest.mark.parametrize("change", LATER)
@pytest.mark.filterwarnings("ignore::remat_opt.BudgetWarning")
def test_a_call_that_does_more_than_when_it_was_recorded(device, change):
    is_late = [False]

    def step(model, x, number):
        is_late[0] = number >= 3
        model(x).backward()

    model = Layers(lambda _, y: LATER[change](y, is_late[0]).cos().cos())
    assert reruns(like_eager(model, device, "min", step, steps=6, time_limit=0.3))


@on_each_device
def test_a_cast_of_a_weight_that_has_since_changed_is_refused(device):
    model, x = Layers().to(device), rows(device)
    with torch.autocast(device, torch.bfloat16):
        model(x)
        model.blocks[3].weight.data.mul_(2)
        with pytest.raises(ro.TraceError, match="inside one autocast block"):
            rt.wrap(model, "50%", **QUICK)(x)


@pytest.mark.parametrize("width", [32, 122, 1000])
def test_a_seal_sees_rows_that_have_moved(width):
    x = torch.randn(1024, width)
    seal = Seal(x)
    assert not seal.is_broken(x)
    assert seal.is_broken(x.copy_(x.flip(0)))


@on_each_device
def test_a_convolution_that_each_thread_tunes_for_itself(device, monkeypatch):
    def action(block, y):
        return functional.conv2d(y.view(-1, WIDTH, 4, 4), block.shift[..., None, None]).view_as(y).cos() / 8

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(catalog, "is_tuned", lambda device: True)
    found = reruns(like_eager(Layers(action), device, "min"))
    if device == "cpu":
        assert any("convolution" in node for node in found)
        monkeypatch.setattr(catalog.Trial, "agrees_across_threads", lambda trial: False)
        assert not any("convolution" in node for node in reruns(like_eager(Layers(action), device, "min")))


def test_a_custom_function_that_counts_its_calls_is_never_rerun():
    calls = []

    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            calls.append(None)
            return x * (1 + len(calls) % 8)

        @staticmethod
        def backward(context, gradient):
            return gradient

    like_eager(Layers(lambda _, y: Counting.apply(y).cos().cos()), "cpu", "75%")
    assert len(calls) == 2 * 4 * 8


@on_each_device
@pytest.mark.parametrize("budget", ["50%", "1TiB"])
def test_a_known_step_has_no_dispatch_mode(device, budget):
    counts = []
    model = Layers(lambda _, y: counts.append(torch._C._len_torch_dispatch_stack()) or y)
    model.blocks[0].weight.register_hook(lambda _: counts.append(torch._C._len_torch_dispatch_stack()))
    wrapped = rt.wrap(model.to(device), budget, **QUICK)
    for number in range(3):
        plain_step(wrapped, rows(device), number)
    assert set(counts) == {0}


@needs_gpu
def test_a_known_step_never_waits_for_the_device():
    wrapped, x = like_eager(Layers(), "cuda"), rows("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        wrapped.zero_grad()
        wrapped(x).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reruns(wrapped)


@pytest.mark.parametrize("write", [torch.Tensor.div_, torch.Tensor.mul_, lambda x, _: x.sin_()])
def test_the_old_value_that_a_write_in_place_saves_is_in_the_plan(write, monkeypatch):
    """Autograd saves a clone of it, whose node comes after the node that reads it."""

    class Gate(nn.Linear):
        def forward(self, x):
            y = super().forward(x).softmax(-1)[:, : WIDTH // 2] * 3
            y = write(y, y.sum(-1, keepdim=True))
            return x + torch.cat([y, y], -1).tanh()

    surprises, restored = [], follower.Follower.restored

    def watched(self, saved):
        if self.stand_in is None and saved.ordinal not in self._directions.stop_of:
            surprises.append(saved.layout)
        return restored(self, saved)

    monkeypatch.setattr(follower.Follower, "restored", watched)
    plain = nn.Sequential(*(Gate(WIDTH, WIDTH) for _ in range(8)))
    x = torch.randn(512, WIDTH)
    plain(x).square().mean().backward()
    expected = [parameter.grad for parameter in plain.parameters()]
    model = rt.wrap(plain, "50%", **QUICK)
    for _ in range(3):
        model.zero_grad()
        model(x).square().mean().backward()
        assert all(torch.equal(p.grad, grad) for p, grad in zip(model.parameters(), expected, strict=True))
    assert model.plan.overhead > 0
    assert not surprises
