"""The allocator is the truth: true peaks, steps that stay in the budget, and a device that runs out."""

import gc
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch

import remat_opt.torch as rt
from remat_opt.torch import devices, measuring
from remat_opt.torch.planning import lowering
from remat_opt.torch.planning.records import Entry
from remat_opt.torch.private import allocator
from remat_opt.torch.runtime import paging
from tests.support.torch_checks import assert_identical, gradients
from tests.support.torch_devices import QUICK, Layers, needs_gpu, on_each_device, reruns, rows, true_peak

CPU, CUDA, META = map(torch.device, ("cpu", "cuda", "meta"))
MIB, GIB = 2**20, 2**30

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
]


@pytest.fixture(autouse=True)
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("REMAT_OPT_CACHE", str(tmp_path))


@on_each_device
def test_a_workspace_is_a_peak_and_not_a_sum(device):
    def chunks():
        for _ in range(20):
            torch.ones(4 * MIB, dtype=torch.uint8, device=device)

    assert 4 * MIB <= measuring.Meter(torch.device(device)).peak(chunks) <= 5 * MIB


@pytest.fixture
def accelerator(monkeypatch):
    """The meta device with statistics, and with a clock that runs beside the host's."""
    state = SimpleNamespace(held=GIB, peak=9 * GIB, host=0.0, busy_until=0.0)

    def launch(seconds, workspace=0):
        state.host += 1e-3
        state.busy_until = max(state.busy_until, state.host) + seconds
        state.peak = max(state.peak, state.held + workspace)

    class Event:
        def __init__(self, *_, **__):
            self.synchronize = synchronize

        def record(self, stream):
            self.time = max(state.busy_until, state.host)

        def elapsed_time(self, other):
            return 1000 * (other.time - self.time)

    def synchronize(*_):
        state.host = max(state.host, state.busy_until)

    functions = {
        "reset_peak_memory_stats": lambda _: setattr(state, "peak", state.held),
        "memory_allocated": lambda _: state.held,
        "max_memory_allocated": lambda _: state.peak,
        "current_stream": lambda _: None,
        "synchronize": synchronize,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.accelerator, name, function)
    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(measuring, "keep_busy", lambda _, seconds: launch(seconds))
    monkeypatch.setattr(measuring, "Seeds", lambda *_, real=measuring.Seeds, **__: real(CPU))
    for module in (measuring, paging):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: state.host))
    return launch


def test_kernels_are_timed_apart_from_their_launches(accelerator):
    def run():
        for _ in range(10):
            accelerator(1e-5, workspace=MIB)

    found = measuring.Meter(META).measure("ten kernels", lambda: run, lambda _: None)
    assert (found.seconds, found.launch, found.peak) == pytest.approx((1e-4, 1e-2, MIB))


@needs_gpu
def test_small_kernels_take_less_than_their_launches():
    x = torch.ones(8, device=CUDA)
    found = measuring.Meter(CUDA).measure("sines", lambda: lambda: [x.sin() for _ in range(50)], len)
    assert 0 < found.seconds < found.launch


@pytest.mark.parametrize(("launch", "cost"), [(1e-6, 1e-4), (1e-3, 1e-3)])
def test_the_slower_of_host_and_device_sets_the_costs(launch, cost):
    entry = Entry(("", "", 0), 0, 1, seconds=1e-4, launch=launch)
    assert lowering._clock([entry] * 9)(entry) == cost


def test_a_link_is_timed_until_its_copies_end(accelerator, monkeypatch):
    class Link:
        """Like a stream, it holds up no host."""

        def __init__(self, *_):
            self.wait = lambda: None

        def write(self, storage):
            self._size = storage.nbytes()
            return self.fetch()

        def fetch(self):
            accelerator(self._size / 1e9)
            return self

    monkeypatch.setattr(paging, "Pager", Link)
    storage = paging._measured.__wrapped__(None, 2, META)
    assert (storage.write_bandwidth, storage.read_bandwidth) == pytest.approx((1e9, 1e9), rel=0.05)


@needs_gpu
def test_a_link_has_the_bandwidth_of_a_plain_copy():
    host, storage = (
        torch.empty(GIB, dtype=torch.uint8, pin_memory=True),
        paging.measured_storage(None, 2, CUDA),
    )
    target, started = host.cuda(), time.perf_counter()
    target.copy_(host)
    assert storage.read_bandwidth <= 1.3 * GIB / (time.perf_counter() - started)


@pytest.mark.parametrize(
    ("requested", "block"), [(0, 0), (1, 512), (513, 1024), (MIB, MIB), (MIB + 1, 2 * MIB + 512)]
)
def test_blocks_are_rounded_and_large_ones_padded(requested, block, monkeypatch):
    monkeypatch.setattr(devices, "has_expandable_segments", lambda: False)
    assert devices.block_bytes(requested, CUDA) == block
    assert devices.block_bytes(requested, CPU) == requested


@pytest.mark.parametrize("is_expandable", [False, True])
def test_the_allocator_is_asked_for_its_settings(is_expandable, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", f"expandable_segments:{not is_expandable}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    snapshot = {"allocator_settings": {"expandable_segments": is_expandable}}
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda: snapshot)
    monkeypatch.setattr(devices, "has_expandable_segments", allocator.has_expandable_segments.__wrapped__)
    assert devices.block_bytes(4 * MIB, CUDA) == (4 if is_expandable else 5) * MIB


def test_cublas_has_a_workspace_for_each_thread_and_stream(monkeypatch):
    monkeypatch.setattr(devices, "_streams", defaultdict(set))
    one = devices.library_bytes(CUDA)
    for stream in ("main", "side", "side"):
        devices.note_stream(CUDA, stream)
    assert devices.library_bytes(CUDA) == 2 * one > 0 == devices.library_bytes(CPU)


@needs_gpu
def test_cublas_takes_no_more_than_is_counted():
    rt.wrap(Layers().cuda(), "50%", **QUICK)(rows("cuda")).backward()
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    assert before - torch.cuda.memory_allocated() <= devices.library_bytes(CUDA)


@pytest.mark.parametrize(("fraction", "free"), [(1.0, 7 * GIB), (0.25, GIB)])
def test_free_bytes_has_the_allocators_cache_and_keeps_to_its_fraction(fraction, free, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5 * GIB, 16 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 3 * GIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    assert devices.free_bytes(CUDA) == free


class Teacher(Layers):
    """Its first pass builds a graph that is thrown away."""

    def forward(self, x):
        target = super().forward(x).detach()
        return (super().forward(x) - 2 * target).square()


@on_each_device
@pytest.mark.parametrize("kind", [Layers, Teacher])
def test_a_first_step_and_a_detached_branch(device, kind):
    model, x = kind(depth=16).to(device), rows(device)
    budget = int(0.45 * true_peak(model, x))
    wrapped = rt.wrap(model, budget, **QUICK)
    assert max(true_peak(wrapped, x) for _ in range(3)) <= budget


@on_each_device
def test_a_step_after_a_failed_one(device):
    def fail(gradient):
        raise FloatingPointError

    def retried(wrapped, x, _):
        handle = model.blocks[12].weight.register_hook(fail)
        loss = wrapped(x)
        with pytest.raises(FloatingPointError):
            loss.backward()
        handle.remove()
        model.zero_grad()
        wrapped(x).backward()

    model, x = Layers(depth=16).to(device), rows(device)
    budget = int(0.6 * true_peak(model, x))
    wrapped = rt.wrap(model, budget, **QUICK)
    assert max(true_peak(wrapped, x, retried) for _ in range(3)) <= budget


GROWING = {
    "a wider dtype": lambda y, is_late: (
        y.to(torch.float64 if is_late else torch.bfloat16).sin().sin().float()
    ),
    "a slice of more": lambda y, is_late: y.repeat(1, 4 if is_late else 1)[:, : y.shape[1]].sin(),
}


@on_each_device
@pytest.mark.parametrize("growth", GROWING)
def test_a_step_that_no_longer_fits_as_it_is(device, growth):
    is_late = [False]
    model, x = Layers(lambda _, y: GROWING[growth](y, is_late[0]), 16).to(device), rows(device)
    budget = int(1.2 * true_peak(model, x))
    wrapped = rt.wrap(model, budget, **QUICK)
    for is_late[0] in (False, False, False, True, True, True):
        assert true_peak(wrapped, x) <= budget


def test_a_rerun_that_gives_a_view_can_be_dropped_again():
    """A linear layer with a bias gives one, for an input of three dimensions."""
    model, x = Layers(depth=16), rows("cpu").view(4, 128, -1)
    budget = int(0.35 * true_peak(model, x))
    wrapped, step = rt.wrap(model, budget, **QUICK), lambda model, x, _: (model(x) + model(x)).backward()
    assert max(true_peak(wrapped, x, step) for _ in range(3)) <= budget


def test_a_node_is_given_room_in_pieces(monkeypatch):
    def fragmented(size, device):
        if size > 32 * MIB:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "UntypedStorage", fragmented)
    assert devices.can_allocate(96 * MIB, 32 * MIB, CUDA)
    assert not devices.can_allocate(96 * MIB, 48 * MIB, CUDA)


_countdown = [0]


@torch.library.custom_op("allocator::hungry", mutates_args=())
def hungry(x: torch.Tensor) -> torch.Tensor:
    _countdown[0] -= 1
    if not _countdown[0]:
        raise torch.OutOfMemoryError
    return x + 1


hungry.register_autograd(lambda context, gradient: gradient)


@pytest.mark.parametrize("call", [12, 17], ids=["forward", "rerun"])
def test_running_out_frees_what_can_return_and_plans_with_less(call):
    model, x = Layers(lambda _, y: hungry(y), 16), rows("cpu")
    budget, expected = int(0.4 * true_peak(model, x)), gradients(model)
    wrapped = rt.wrap(model, budget, **QUICK)
    for _ in range(2):
        true_peak(wrapped, x)
    assert any("hungry" in node for node in reruns(wrapped))
    _countdown[0] = call
    for _ in range(3):
        true_peak(wrapped, x)
        assert_identical(gradients(model), expected)
    assert _countdown[0] < 0
    assert true_peak(wrapped, x) <= wrapped.plan.budget < budget


@needs_gpu
@pytest.mark.parametrize("share", [None, 0.9], ids=["auto", "more than there is"])
def test_a_device_that_is_too_small_for_eager(share):
    model, x = Layers(depth=48).cuda(), rows("cuda")
    eager, expected = true_peak(model, x), gradients(model)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_allocated() + 0.5 * eager
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        wrapped = rt.wrap(model, int(share * eager) if share else "auto", **QUICK)
        for _ in range(4):
            true_peak(wrapped, x)
            assert_identical(gradients(model), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert wrapped.plan.peak_ram <= allowed
