"""Paging beside compute, in both executors: eager's results, the budget, the files, and what can go wrong."""

import copy
import errno
import gc
import io
import os
import pickle
import shutil
import subprocess
import sys
import threading
import weakref
from itertools import count
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn

import remat_opt as ro
import remat_opt.torch as rt
from remat_opt.frontends import page_files
from remat_opt.frontends.bandwidth import fitted_storage
from remat_opt.frontends.page_files import Extent
from remat_opt.frontends.transfers import READS, WRITES, Transfer
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import DROP, PAGE
from remat_opt.torch.runtime import paging
from remat_opt.torch.runtime.interpreter import Interpreter
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.seals import Seal
from remat_opt.torch.tensors import bytes_of
from tests.support.torch_checks import (
    ROWS,
    Stack,
    assert_identical,
    assert_like_eager,
    batch,
    bytes_for,
    compare,
    files_in,
    gradients,
    is_on_tape,
    step_peak,
    steps,
    train_step,
)

FAST = ro.Storage(read_bandwidth=1e10, write_bandwidth=1e10)
PATIENCE = 20  # seconds, which only a failing test waits for

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture
def options(tmp_path):
    """A storage so fast that any plan pages."""
    return {"storage": FAST, "channels": 2, "page_directory": tmp_path, "time_limit": 0.3, "gap": 0.05}


@pytest.fixture(params=["tape", "traced"])
def either(request, options):
    return options | ({"constraints": [ro.constraints.MaxReruns(99)]} if request.param == "traced" else {})


@pytest.fixture
def late(monkeypatch):
    """A transfer is held up until someone waits for it, so code that does not wait gets a wrong value.

    Returns a log of "began" and "awaited", each with the transfer's queue and number.
    """
    log, gates = [], []

    class Late(Transfer):
        def __init__(self, queue, work):
            gate = threading.Event()
            self.mark = queue, len(gates)
            gates.append(gate)
            log.append(("began", *self.mark))
            super().__init__(queue, lambda: work() if queue is None or gate.wait(PATIENCE) else "forgotten")

        def let_through(self):
            for gate in gates[: self.mark[1] + 1]:
                gate.set()

        def wait(self):
            log.append(("awaited", *self.mark))
            self.let_through()
            super().wait()

        def __del__(self):
            self.let_through()
            super().__del__()

    monkeypatch.setattr(paging, "Transfer", Late)
    monkeypatch.setattr(paging, "_LEAST_QUEUED", 0)
    return log


def pages(wrapped):
    return [node for action, node in wrapped.plan.schedule if action == "page_out"]


def planned(model, options, budget="50%"):
    wrapped = rt.wrap(model, budget, **options)
    steps(2)(wrapped)
    assert pages(wrapped)
    wrapped.zero_grad()
    return wrapped


def assert_trains_like_eager(wrapped, model, rows=ROWS):
    x = batch(rows)
    assert_like_eager(wrapped, model, lambda m: train_step(m, x))


def thrice(model, x):
    loss = model(x)
    loss.backward(retain_graph=True)
    (2 * loss).backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize("channels", [None, 1, 2])
def test_results_are_eagers_within_the_budget(either, channels, late, tmp_path):
    model = Stack(lambda model, hidden: nn.functional.dropout(hidden, 0.1))
    budget = bytes_for(0.5, model, batch())
    wrapped = compare(model, budget, steps(), **either | {"channels": channels})
    assert pages(wrapped)
    assert wrapped.plan.channels == channels
    assert is_on_tape(wrapped) == ("constraints" not in either)
    assert step_peak(wrapped, batch()) <= budget
    assert not files_in(tmp_path)


def test_retain_graph(either, late, tmp_path):
    budget = bytes_for(0.7, Stack(), batch())
    wrapped = compare(Stack(), budget, steps(run=thrice), accumulate_gradients=True, **either)
    assert pages(wrapped)
    assert step_peak(wrapped, batch(), thrice) <= budget
    assert not files_in(tmp_path)


def test_the_tape_runs_just_the_transfers_and_reruns_of_its_plan(options, monkeypatch):
    """Its results and its gradients are large, and must not be counted twice."""
    model = nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(256, 256), nn.Tanh())))
    x, moves = torch.randn(512, 256), []
    for channels in (None, 2):
        only_pages = {"method": ro.formulations.AdaptiveOffload(recompute=False), "channels": channels}
        wrapped = rt.wrap(model, "80%", x, **options | only_pages)
        model.zero_grad()
        with monkeypatch.context() as patch, torch.profiler.profile() as profiler:
            for name, action in (("write", "page_out"), ("read", "page_in")):
                real = getattr(Extent, name)
                patch.setattr(Extent, name, lambda *args, f=real, a=action: moves.append(a) or f(*args))
            wrapped(x).sum().backward()
        assert moves
        assert sorted(moves) == sorted(action for action, _ in wrapped.plan.schedule if "page" in action)
        assert sum(event.name == "aten::tanh" for event in profiler.events() if not event.cpu_children) == 8
        moves.clear()
        model.zero_grad()


def overlapped(log, queue):
    """How many transfers had compute between their start and the first wait for them."""
    began = [(position, entry[2]) for position, entry in enumerate(log) if entry[:2] == ("began", queue)]
    return sum(("computed",) in log[start : log.index(("awaited", queue, number))] for start, number in began)


@pytest.mark.parametrize("channels", [1, 2])
def test_compute_goes_on_while_transfers_are_held_up(either, channels, late, monkeypatch):
    def noting(*args, real=Interpreter.run):
        late.append(("computed",))
        return real(*args)

    monkeypatch.setattr(Interpreter, "run", noting)
    model = Stack()
    if "constraints" not in either:  # the tape leaves most of the computing to the model and to autograd
        for layer in model.layers:
            layer.register_forward_hook(lambda *_: late.append(("computed",)))
            layer.weight.register_hook(lambda _: late.append(("computed",)))
    wrapped = planned(model, either | {"channels": channels})
    late.clear()
    loss = wrapped(batch())
    forward = len(late)
    loss.backward()
    assert overlapped(late, WRITES) > 1
    assert overlapped(late[forward:], READS if channels == 2 else WRITES) > 1


def in_place(model, hidden):
    """The sine needs a sum, whose rerun reads a value that has since been overwritten."""
    flipped = hidden.neg()
    waves = (flipped + 1).sin()
    return waves + flipped.relu_()


def through_numpy(model, hidden):
    scale = hidden.detach().neg()
    waves = (0.3 * hidden + scale).sin()
    scale.numpy()[:] = 0.5
    return waves * scale


def filled_from_outside(model, hidden):
    scale = hidden.detach().neg()
    scale.numpy()[:] = hidden.detach().numpy() > 0
    return hidden * scale


@pytest.mark.parametrize("action", [in_place, through_numpy, filled_from_outside])
def test_a_change_during_the_write_does_not_reach_the_page(action, options, late, monkeypatch):
    """Whatever the plan, the forward pass is told to page the value that changes, and to drop the rest."""

    def guide(program, real=Program.guide.func):
        return {name: [PAGE if name[1] == "neg" else DROP] for name in real(program)}

    monkeypatch.setattr(Program, "guide", property(guide))
    monkeypatch.setattr(Program, "can_be_followed", False)
    compare(Stack(action), "70%", steps(2), **options)
    assert late


def test_a_result_that_the_caller_changes_is_not_paged_as_if_it_were_the_old_one(options):
    table, value = Table(torch.device("cpu"), paging.Pager(options["page_directory"], 2)), torch.ones(64)
    slot = table.add(table.track(value.untyped_storage()))
    table.hold(slot, value.data)
    slot.seal = Seal(value)
    value.zero_()
    del value
    assert not table.reduce_to(0, may_page=True)
    assert slot.page is None


def test_other_lengths_and_later_processes_keep_the_overlap(options, late, caplog):
    model = Stack()
    budget, lengths = bytes_for(0.5, model, batch()), (ROWS, ROWS, ROWS - 100, ROWS + 50, ROWS - 100)
    wrapped = rt.wrap(copy.deepcopy(model), budget, **options)
    for rows in lengths:
        assert step_peak(wrapped, batch(rows)) <= budget
        assert_trains_like_eager(wrapped, model, rows)
        assert_overlaps(wrapped)
    with caplog.at_level("INFO", "remat_opt.torch"):
        assert_overlaps(planned(model, options, budget))
        assert "Reused" in caplog.text
        caplog.clear()
        assert planned(model, options | {"channels": 1}, budget).plan.channels == 1
        assert "Planned" in caplog.text


def assert_overlaps(wrapped):
    plan, graph = wrapped.plan, wrapped.graph
    assert ro.simulate(graph, plan).cost == pytest.approx(plan.cost)
    serial = ro.simulate(graph, plan.schedule, storage=FAST)
    assert plan.cost - serial.compute_cost < 0.5 * serial.paging_cost


def test_a_saved_plan_pages_as_it_was_planned(options, late, tmp_path):
    model = Stack()
    planned(model, options).plan.save(tmp_path / "plan.json")
    late.clear()
    compare(model, None, steps(), plan=tmp_path / "plan.json", page_directory=tmp_path)
    assert {queue for _, queue, _ in late} == {WRITES, READS}


def test_a_backend_pages_across_a_graph_break(options, late, tmp_path):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Stack(), Stack()

        def forward(self, x):
            loss = self.first(x)
            torch._dynamo.graph_break()
            return loss + self.second(x)

    torch.compiler.reset()
    model, backend = Halves(), rt.backend("50%", **options)
    compiled = torch.compile(copy.deepcopy(model), backend=backend)
    for _ in range(3):
        assert_trains_like_eager(compiled, model)
    assert ("began", READS) in {entry[:2] for entry in late}
    assert step_peak(compiled, batch()) <= bytes_for(0.55, model, batch())
    assert not files_in(tmp_path)


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="Inductor needs C++")
def test_fused_kernels_wait_for_their_pages(options, late):
    model, x = Stack(depth=3), batch()
    wrapped = rt.wrap(copy.deepcopy(model), "70%", compile=True, **options)
    for each in (wrapped, model):
        train_step(each, x)
    assert pages(wrapped)
    torch.testing.assert_close(gradients(wrapped), gradients(model))
    assert step_peak(wrapped, x) <= wrapped.plan.budget


@pytest.mark.parametrize("channels", [None, 2])
@pytest.mark.parametrize("room", [0, 2])
def test_a_full_disk_is_an_error_and_leaves_no_file(either, channels, room, tmp_path, monkeypatch):
    model, writes = Stack(), count()
    wrapped = planned(copy.deepcopy(model), either | {"channels": channels}, "40%")

    class Filling(io.FileIO):
        def write(self, data):
            if next(writes) < room:
                return super().write(data)
            super().write(data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(page_files, "open", lambda path, mode, **_: Filling(path, mode), raising=False)
        with pytest.raises(ro.FileError, match=r"No space left.*another page_directory") as caught:
            train_step(wrapped, batch())
    assert str(tmp_path) in str(caught.value)  # whose traceback still holds the step
    assert not files_in(tmp_path)
    assert torch.autograd.is_multithreading_enabled()
    assert_trains_like_eager(wrapped, model)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_pages_have_no_name_that_a_killed_process_would_leave(either, tmp_path):
    loss = planned(Stack(), either)(batch())
    assert files_in(tmp_path)
    assert not list(tmp_path.iterdir())
    loss.backward()


def test_steps_that_end_early_leave_nothing(either, late, tmp_path):
    model = Stack()
    wrapped = planned(copy.deepcopy(model), either)
    wrapped(batch())
    for skipped in (1, len(pages(wrapped)) + 2):  # in the forward pass, and in the backward pass
        with pytest.MonkeyPatch.context() as patch:
            waits, real = count(), paging.Transfer.wait

            def interrupted(transfer, waits=waits, real=real, skipped=skipped):
                if next(waits) == skipped:
                    raise KeyboardInterrupt
                real(transfer)

            patch.setattr(paging.Transfer, "wait", interrupted)
            with pytest.raises(KeyboardInterrupt):
                train_step(wrapped, batch())
    gc.collect()
    assert not files_in(tmp_path)
    assert_trains_like_eager(wrapped, model)


def test_a_forward_pass_that_raises_frees_its_tensors():
    seen = []

    def failing(model, hidden):
        seen.append(weakref.ref(hidden.untyped_storage()))
        return hidden if len(seen) < 4 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        rt.wrap(Stack(failing), "50%")(batch())
    gc.collect()
    assert not any(storage() is not None for storage in seen)


def test_copies_and_pickles_made_in_mid_step_page_by_themselves(tmp_path):
    model = nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(16, 16), nn.Tanh())))
    method = ro.formulations.AdaptiveOffload(recompute=False)
    wrapped = rt.wrap(
        model, "60%", batch(), method=method, channels=2, page_directory=tmp_path, time_limit=0.3
    )
    x, result = batch(), wrapped(batch())
    expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    for other in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        for _ in range(2):
            assert_identical(torch.autograd.grad(other(x).sum(), [*other.parameters()]), expected)
        assert pages(other)
    result.sum().backward()


def test_a_tensor_written_twice_has_two_pages_which_go_with_the_last(tmp_path):
    pager, value = paging.Pager(tmp_path), torch.zeros(8, dtype=torch.uint8)
    first = pager.write(value.untyped_storage())
    for _ in range(5):
        latest = pager.write(value.add_(1).untyped_storage())
    assert [bytes_of(page.fetch().wait())[0] for page in (first, latest)] == [0, 5]
    del first, latest
    assert not files_in(tmp_path)
    assert value.untyped_storage().resizable()


def test_channels_imply_a_storage_that_is_measured_once(tmp_path, monkeypatch):
    folders, real = set(), paging.PageFile
    monkeypatch.setattr(paging, "PageFile", lambda folder: folders.add(Path(folder)) or real(folder))
    options = {"page_directory": tmp_path, "time_limit": 0.3}
    storage = rt.wrap(Stack(), "100%", batch(), channels=2, **options).plan.storage
    assert folders == {tmp_path}
    assert not files_in(tmp_path)
    folders.clear()
    assert rt.wrap(Stack(), "100%", batch(), storage="measure", channels=1, **options).plan.storage == storage
    named = rt.wrap(Stack(), "100%", batch(), storage="nvme", channels=2, **options).plan.storage
    assert named.read_bandwidth == ro.Storage.preset("nvme").read_bandwidth != storage.read_bandwidth
    assert not folders


def test_a_storage_is_fitted_to_its_timings():
    storage = fitted_storage(lambda size: (1e-4 + size / 1e9, 2e-4 + size / 3e9))
    figures = storage.write_latency, storage.write_bandwidth, storage.read_latency, storage.read_bandwidth
    assert figures == pytest.approx((1e-4, 1e9, 2e-4, 3e9), rel=0.05)


def test_bad_options_are_refused(tmp_path):
    with pytest.raises(ro.OptionError, match="channels"):
        rt.wrap(Stack(), "50%", channels=3)
    with pytest.raises(ro.FileError, match=r"nowhere.*page_directory"):
        rt.wrap(Stack(), "50%", channels=2, page_directory=tmp_path / "nowhere")(batch())


SCRIPT = """
import os, resource, sys, torch
import remat_opt as ro
from remat_opt.torch.runtime.paging import Pager
from remat_opt.torch.tensors import bytes_of

def round_trip(page):
    assert bytes_of(page.fetch().wait()).equal(value)

value, pager = torch.arange(200, dtype=torch.uint8), Pager(sys.argv[1], 2)
page = pager.write(value.untyped_storage())
round_trip(page)
if not os.fork():
    round_trip(Pager(sys.argv[1], 2).write(value.untyped_storage()))
    del page
    sys.exit()
assert os.wait()[1] == 0
round_trip(page)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    Pager(sys.argv[1], 2).write(torch.zeros(1000).untyped_storage()).wait()
except ro.FileError as error:
    print(error)
unfinished = [pager.write(value.untyped_storage()) for _ in range(200)]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_a_limit_on_files_and_an_exit_in_mid_write(tmp_path):
    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", SCRIPT, tmp_path], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "File too large" in done.stdout
    assert not files_in(tmp_path)
