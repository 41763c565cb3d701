"""Paging weights, gradients and optimizer state, under loops that know nothing of it."""

import copy
import ctypes
import errno
import gc
import io
import logging
import multiprocessing
import os
import subprocess
import sys
from collections import deque
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import remat_opt as ro
import remat_opt.torch as rt
from remat_opt.torch.module import runner_of
from remat_opt.torch.private.modes import Modes
from remat_opt.torch.state import homes, pages, pool
from remat_opt.torch.state.forecast import Forecast
from remat_opt.torch.tensors import bytes_of, page_of
from tests.support.torch_checks import assert_identical
from tests.support.torch_devices import highest_allocation, needs_gpu
from tests.support.torch_models import peak_of

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="state is paged only on Linux"),
    pytest.mark.usefixtures("seeded_torch", "no_pages_left"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
]

WIDTH, DEPTH, ROWS = 128, 16, 16
WEIGHT = 4 * WIDTH * WIDTH
BUDGET = 12 * WEIGHT  # of 64 with gradients and Adam


class LateCopy:
    """Stands for a copy on another stream, which may happen at any time before it is waited for."""

    def __init__(self, queue, storage, host, *, writes):
        self.pair = (host, bytes_of(storage)) if writes else (bytes_of(storage), host)

    def wait(self):
        if self.pair:
            self.pair[0].copy_(self.pair[1])
        self.pair = None


@pytest.fixture(params=["mapped", "copied", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """With "copied", the CPU pages as an accelerator does."""
    if request.param == "copied":
        monkeypatch.setattr(pool, "MappedPage", pages.CopiedPage)
        monkeypatch.setattr(pages.CopiedPage, "copy", LateCopy)
        monkeypatch.setattr(homes.Homes, "for_accelerator", homes.Homes.in_file)
    if request.param == "cuda":  # or its workspaces would be far larger than these budgets
        monkeypatch.setattr("remat_opt.torch.tape.footprint.library_bytes", lambda device: 0)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def no_pages_left():
    yield
    torch.ones((), requires_grad=True).backward()  # the engine holds a failed pass until the next
    gc.collect()
    nn.functional.relu(torch.zeros(1))
    assert not Modes.now().function, "a mode stays on although the paged model has gone"


def network(device="cpu"):
    torch.manual_seed(0)
    layers = (
        x for _ in range(DEPTH) for x in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.1))
    )
    return nn.Sequential(*layers).to(device)


def loss_of(model, rows=ROWS):
    return model(torch.randn(rows, WIDTH, device=next(model.parameters()).device)).sin().mean()


def train(model, optimizer=None, steps=3, rows=ROWS):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for _ in range(steps):
        for _ in range(2):
            loss_of(model, rows).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return optimizer.state_dict()["state"]


def pool_of(wrapped):
    return runner_of(wrapped).tape.paging.pool


def like_plain(script, device="cpu", make=network, budget=BUDGET, **options):
    """What the script returns, and the weights after it. Returns the wrapper."""
    plain, results = make(device), []
    wrapped = rt.wrap(make(device), budget, **options)
    for model in (wrapped, plain):
        torch.manual_seed(1)
        results.append([script(model), model.state_dict()])
    assert_identical(*results)
    assert not any(map(page_of, model.parameters()))
    return wrapped


class Lion(torch.optim.Optimizer):
    """Not PyTorch's own, so nothing is known of it. It works on whole lists, and through `.data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for group in self.param_groups:
            weights, gradients = zip(*((x.data, x.grad) for x in group["params"]), strict=True)
            means = [
                self.state[x].setdefault("mean", torch.zeros(x.shape, device=x.device))
                for x in group["params"]
            ]
            signs = torch._foreach_sign(torch._foreach_lerp(means, gradients, 0.1))
            torch._foreach_addcmul_(weights, signs, signs, -torch.arange(len(signs)) / 1e4)
            torch._foreach_add_(weights, signs, alpha=-group["lr"])
            torch._foreach_lerp_(means, gradients, 0.01)


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "on lists": lambda x: torch.optim.Adam(x, amsgrad=True, foreach=True),
    "fused": lambda x: torch.optim.AdamW(x, fused=True),
    "momentum": lambda x: torch.optim.SGD(x, 0.1, momentum=0.9, nesterov=True, foreach=True),
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
    "unknown": Lion,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_gives_the_plain_weights_and_state(name, device):
    wrapped = like_plain(lambda model: train(model, OPTIMIZERS[name](model.parameters())), device)
    assert pool_of(wrapped).bytes_written > DEPTH * WEIGHT
    assert all(type(x) is nn.Parameter for x in wrapped.parameters())


@pytest.mark.parametrize("name", ["AdamW", "on lists", "fused", "unknown"])
@pytest.mark.parametrize("device", ["copied"], indirect=True)
def test_the_whole_loop_keeps_the_budget(name, device):
    """Copied pages come from the allocator, so its peak is all that is resident."""
    wrapped = rt.wrap(network(), BUDGET)
    optimizer = OPTIMIZERS[name](wrapped.parameters())
    train(wrapped, optimizer, 2)
    pool_of(wrapped).set_limit(0)
    small = sum(x.nbytes for x in (*wrapped.parameters(), *state_of(optimizer)) if page_of(x) is None)
    assert BUDGET / 2 < small + peak_of(lambda: train(wrapped, optimizer, 2)) <= BUDGET


def train_on_a_sum(model, optimizer, calls, penalty):
    for _ in range(2):
        loss = sum(loss_of(model, rows=2) for _ in range(calls))
        (loss + penalty * sum(x.norm() for x in model.parameters() if penalty)).backward()
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize(("calls", "penalty"), [(2, 0), (4, 0), (1, 0.1)])
@pytest.mark.parametrize("device", ["copied"], indirect=True)
@pytest.mark.parametrize("is_block", [False, True])
def test_the_partial_gradients_of_weights_that_are_used_again_are_paged(calls, penalty, is_block, device):
    def script(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train_on_a_sum(model, optimizer, calls, penalty)
        for page in filter(None, map(page_of, model.parameters())):
            page.pool.set_limit(0)
        return peak_of(lambda: train_on_a_sum(model, optimizer, calls, penalty)), model.state_dict()

    with rt.budget(BUDGET) if is_block else nullcontext():
        peak, weights = script(network() if is_block else rt.wrap(network(), BUDGET))
    assert_identical(weights, script(network())[1])
    assert peak <= BUDGET < DEPTH * WEIGHT


@pytest.mark.parametrize("weights", [24, 40])
def test_lazy_modules_draw_the_plain_numbers(weights):
    """With more room the first step fits, and only the optimizer's state does not."""

    def make(device):
        return nn.Sequential(*(x for _ in range(DEPTH) for x in (nn.LazyLinear(WIDTH), nn.Dropout(0.1))))

    assert pool_of(like_plain(train, make=make, budget=weights * WEIGHT)).has_paged


def test_a_block_pages_one_model_after_another():
    def script():
        model = network()
        train(model)
        return [x.sum().item() for x in model.parameters()]

    with rt.budget(BUDGET):
        found = [(script(), gc.collect())[0] for _ in range(2)]
    assert found == [script()] * 2


def test_weights_in_one_storage_are_named_as_the_cause():
    wrapped = rt.wrap(network(), BUDGET)
    train(wrapped, steps=1)
    nn.utils.vector_to_parameters(torch.rand(2 * DEPTH * WIDTH**2), wrapped.parameters())
    with pytest.raises(ro.NoPlanError, match="share a storage") as caught:
        train(wrapped, steps=1)
    assert '"min"' not in str(caught.value)
    caught.value.__traceback__ = None


def state_of(optimizer):
    return [x for state in optimizer.state.values() for x in state.values()]


def test_a_closure_and_a_loss_scale(device):
    def script(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 2.0**10)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = loss_of(model) * factor
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            scaler.step(optimizer), scaler.update()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step(lambda: loss_of(model).backward())
        return scaler.get_scale()

    like_plain(script, device)


def test_tied_weights_an_average_and_evaluation(device):
    def tied(device):
        model = network(device)
        model[-3].weight = model[0].weight
        return model

    def script(model):
        average, found = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)), []
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            train(model.train(), optimizer, 1)
            average.update_parameters(model)
            with torch.inference_mode():
                found += [loss_of(model.eval()), loss_of(average.eval())]
        return found, average.state_dict()

    like_plain(script, device, tied)


def test_saving_and_resuming(device):
    def script(model):
        optimizer, file = torch.optim.AdamW(model.parameters()), io.BytesIO()
        train(model, optimizer, 1)
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        train(model, optimizer, 1)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights), optimizer.load_state_dict(state)
        return train(model, optimizer, 2)

    like_plain(script, device)


def test_older_views_and_later_pointers_see_the_same_bytes(device):
    model, plain = network(device), network(device)
    view = model[0].weight.detach()[3]
    wrapped = rt.wrap(model, BUDGET)
    address = wrapped[3].weight.data_ptr() if device == "cpu" else None
    array = wrapped[6].weight.detach().numpy() if device == "cpu" else None
    for each in (wrapped, plain):
        torch.manual_seed(1)
        train(each)
    assert_identical(view, plain[0].weight.detach()[3])
    if device == "cpu":
        assert_identical(torch.from_numpy(array), plain[6].weight.detach())
        assert (
            ctypes.string_at(wrapped[3].weight.data_ptr(), WEIGHT)
            == plain[3].weight.detach().numpy().tobytes()
        )
        assert address == wrapped[3].weight.data_ptr()


@pytest.mark.parametrize("device", ["mapped", "copied"], indirect=True)
def test_a_write_that_nothing_sees_is_kept(device):
    def script(model):
        for _ in range(3):
            train(model, steps=1)
            for weight in (x for x in model.parameters() if x.dim() == 2):
                weight.sum()  # which brings it in
                with torch._C.DisableTorchFunction():
                    ctypes.memset(weight.data_ptr(), 0, 4 * WIDTH)

    like_plain(script, device)


def test_a_weight_that_numpy_shares_stays_where_it_is():
    model = network()
    arrays = [model[0].weight.detach().numpy(), torch.rand(WIDTH, WIDTH).numpy()]
    model[3].weight.data = torch.from_numpy(arrays[1])
    train(rt.wrap(model, BUDGET + 8 * WEIGHT))
    assert_identical([*map(torch.from_numpy, arrays)], [model[0].weight.detach(), model[3].weight.detach()])


def test_weights_that_were_loaded_from_a_file_are_paged_and_the_file_is_untouched(tmp_path):
    torch.save(network().state_dict(), tmp_path / "weights")
    before = (tmp_path / "weights").read_bytes()

    def loaded(device):
        model = network(device)
        model.load_state_dict(torch.load(tmp_path / "weights"), assign=True)
        return model

    wrapped = like_plain(train, make=loaded)
    assert all(page_of(x) for x in wrapped.parameters() if x.dim() == 2)
    assert (tmp_path / "weights").read_bytes() == before


def test_frozen_weights_are_never_written_back(device):
    model = network(device).requires_grad_(False)
    model[1].requires_grad_()
    wrapped = rt.wrap(model, 8 * WEIGHT)
    train(wrapped, torch.optim.AdamW(model[1].parameters()), 4)
    assert pool_of(wrapped).bytes_written <= DEPTH * WEIGHT < pool_of(wrapped).bytes_read


def test_more_room_moves_fewer_bytes_and_ample_room_none(caplog):
    caplog.set_level(logging.INFO, "remat_opt.torch")
    moved = []
    for weights in (100, 56, 36, 16):
        assert "paged" not in caplog.text or moved[-1]
        wrapped = like_plain(lambda model: train(model, steps=4), budget=weights * WEIGHT)
        traffic = rt.report(wrapped).paged_state
        moved.append(traffic.read + traffic.written if traffic else 0)
    assert 0 == moved[0] < moved[1] < moved[2] < moved[3]
    assert "are paged to files" in caplog.text
    assert "4.00 MiB of weights, gradients and optimizer state are paged" in str(rt.report(wrapped))


@pytest.mark.parametrize("budget", ["50%", "min"])
def test_a_share_and_the_least_budget_page_no_state(budget):
    wrapped = like_plain(lambda model: train(model, rows=2048, steps=1), budget=budget)
    assert not any(map(page_of, wrapped.parameters()))
    with pytest.raises(ro.OptionError, match="page_state=True needs a budget such as"):
        rt.wrap(network(), budget, page_state=True)


def test_by_default_it_recomputes_where_that_fits_and_pages_where_it_does_not():
    def script(model):
        for _ in range(3):
            model.zero_grad()
            loss_of(model, 1024).backward()
        return [x.grad for x in model.parameters()]

    least = like_plain(script, budget="min").plan.peak_ram
    assert pool_of(like_plain(script, budget=least + WEIGHT)) is None
    assert pool_of(like_plain(script, budget=least - 12 * WEIGHT)).has_paged
    with pytest.raises(ro.NoPlanError, match="Paging the weights, gradients and optimizer state would need"):
        script(rt.wrap(network(), least - 36 * WEIGHT))


@pytest.mark.parametrize(("bandwidth", "pages"), [(1e15, True), (1e3, False)])
def test_when_asked_it_pages_wherever_that_is_quicker(bandwidth, pages, monkeypatch):
    storage = ro.Storage(read_bandwidth=bandwidth, write_bandwidth=bandwidth)
    monkeypatch.setattr("remat_opt.torch.state.paging.measured_storage", lambda *_: storage)
    wrapped = like_plain(lambda model: train(model, rows=256), budget=140 * WEIGHT, page_state=True)
    assert (pool_of(wrapped) is not None) == pages


def test_switched_off_it_says_what_it_would_need():
    with pytest.raises(ro.NoPlanError, match="Leave out page_state=False"):
        train(rt.wrap(network(), BUDGET, page_state=False))


def test_a_block_pages_a_model_as_it_is_built(device):
    def script():
        model = network(device)
        return train(model), model.state_dict()

    with rt.budget(BUDGET):
        found = script()
    assert all(page_of(x) for x in found[1].values() if x.dim() == 2)
    assert_identical(found, script())


def test_a_wrapped_function(device):
    models = network(device), network(device)
    for model, loss in zip(models, (rt.wrap(loss_of, BUDGET), loss_of), strict=True):
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(1)
        for _ in range(3):
            loss(model).backward()
            optimizer.step(), optimizer.zero_grad()
    assert page_of(models[0][0].weight)
    assert_identical(*(x.state_dict() for x in models))


def test_a_cast_and_another_budget_take_the_weights_over(device):
    def script(model):
        train(model, steps=1)
        model.double().float()
        train(model, steps=1)
        is_wrapped = runner_of(model) is not None
        train(rt.wrap(model, 2 * BUDGET) if is_wrapped else model, steps=1)
        train(rt.wrap(model, 10 * BUDGET, page_state=False) if is_wrapped else model, steps=1)

    assert not any(map(page_of, like_plain(script, device).parameters()))


@needs_gpu
@pytest.mark.parametrize("way", ["device", "to"])
def test_a_model_larger_than_the_budget_gets_to_the_gpu(way):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(64)))  # 1 GiB

    def script(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.ones(64, 2048, device="cuda")).sin().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        found.append({name: x.cpu() for name, x in model.state_dict().items()})

    found, budget, before = [], 2**29, torch.cuda.memory_allocated()
    options = {"device": "cuda"} if way == "device" else {}
    assert (
        highest_allocation(lambda: script(rt.wrap(make(), budget, **options).to("cuda"))) - before <= budget
    )
    script(make().cuda())
    assert_identical(*found)


@pytest.mark.parametrize("files", [3, DEPTH + 3, 2 * DEPTH + 3, 3 * DEPTH])
def test_a_full_disk_leaves_whole_weights_that_can_be_saved(files, monkeypatch):
    """It fills as the weights, the gradients, or the optimizer's state go out."""
    versions, plain = [copy.deepcopy(network().state_dict())], network()
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01)
    optimizer.register_step_post_hook(lambda *_: versions.append(copy.deepcopy(plain.state_dict())))
    torch.manual_seed(1)
    train(plain, optimizer)
    model, allocate, left = network(), os.posix_fallocate, deque(range(files))

    def fill(*arguments):
        if not left:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        left.pop(), allocate(*arguments)

    monkeypatch.setattr(os, "posix_fallocate", fill)
    torch.manual_seed(1)
    with pytest.raises(ro.FileError, match=r"No space left on device\. Make room there"):
        train(rt.wrap(model, BUDGET))
    torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert any(all(torch.equal(saved[name], x) for name, x in each.items()) for each in versions)


def test_a_full_host_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(homes, "_host_room", lambda: 0)
    monkeypatch.setattr(homes, "_reads_files", lambda device: False)
    with pytest.raises(ro.FileError, match=r"host has no room to pin another 1\.00 MiB"):
        homes.Homes(torch.device("cuda", 0), None).for_accelerator(2**20)


def test_pages_have_no_name_and_go_with_their_tensors(tmp_path):
    def mapped():
        return [x for x in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in x]

    wrapped = rt.wrap(network(), BUDGET, page_directory=tmp_path)
    train(wrapped)
    assert not [*tmp_path.iterdir()]
    assert len(mapped()) >= DEPTH
    assert all(x.endswith("(deleted)") for x in mapped())
    del wrapped
    gc.collect()
    assert not mapped()


def _change(weight):
    try:
        weight.detach().zero_()
    except ro.TraceError:
        os._exit(0)
    os._exit(1)


def test_a_forked_process_cannot_change_the_weights():
    wrapped = rt.wrap(network(), BUDGET)
    train(wrapped, steps=1)
    child = multiprocessing.get_context("fork").Process(target=_change, args=[wrapped[0].weight])
    child.start(), child.join()
    assert child.exitcode == 0
    assert wrapped[0].weight.any()


@pytest.mark.parametrize("page_state", [None, True])
def test_data_parallel_training_is_refused_before_its_first_step(page_state, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model = network()
        with pytest.raises(ro.RematError, match="DDP or FSDP"):
            train(nn.parallel.DistributedDataParallel(rt.wrap(model, BUDGET, page_state=page_state)))
        assert_identical(model.state_dict(), network().state_dict())
    finally:
        torch.distributed.destroy_process_group()


def test_the_forecast_finds_a_loop_with_repeats_inside_it():
    loop = [*"abcdcba" * 4, *"xyz", *"axbycz"]
    forecast, uses = Forecast(), [x for i, x in enumerate(loop * 6) if i == 0 or x != (loop * 6)[i - 1]]
    dues = [forecast.note(x) for x in uses]
    steady = range(len(uses) // 2, 5 * len(uses) // 6)
    assert [dues[i] for i in steady] == [uses.index(uses[i], i + 1) + 1 for i in steady]


GROWTH = """
import sys, torch, remat_opt.torch as rt
def size(key): return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(key)) / 1024
def run(width, budget, file):
    model = rt.wrap(torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(64))), budget)
    optimizer = torch.optim.AdamW(model.parameters())
    open("/proc/self/clear_refs", "w").write("5")
    for _ in range(2):
        model(torch.randn(8, width)).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        optimizer.load_state_dict(torch.load(file)[1])
torch.set_num_threads(1)
run(64, "500KiB", sys.argv[1])
before = size("VmRSS")
run(512, "24MiB", sys.argv[1])
print(size("VmHWM") - before)
"""


def test_the_process_holds_little_of_its_state_as_it_trains_saves_and_loads(tmp_path):
    """It has 256 MiB, and would load 192 more."""
    assert float(subprocess.check_output([sys.executable, "-c", GROWTH, tmp_path / "saved"])) < 96
