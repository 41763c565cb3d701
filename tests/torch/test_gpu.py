"""On a CUDA device, with `pytest tests/torch/test_gpu.py`. The tests of the second half need none."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch import nn
from torch.nn import functional

import remat_opt as ro
import remat_opt.torch as rt
from remat_opt.torch import costs, measuring
from remat_opt.torch.runtime import paging
from remat_opt.torch.tensors import Layout
from tests.support.torch_checks import is_on_tape
from tests.support.torch_devices import highest_allocation, needs_gpu

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHAPE = (64, 256, 256)  # 16 MiB, well above the allocator's padding
WIDTH = SHAPE[-1]
QUICK = {"time_limit": 2, "gap": 0.01}

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
]


class Gpu:
    """Its peaks leave out what earlier tests still hold, and count cuBLAS's workspaces."""

    device = CUDA

    def __init__(self):
        gc.collect()
        torch.cuda.init()
        torch._C._cuda_clearCublasWorkspaces()
        self._others = torch.cuda.memory_allocated()

    def peak(self, model, x):
        model.zero_grad()
        return highest_allocation(lambda: model(x).backward()) - self._others


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """With deterministic kernels, and nothing measured or planned yet."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setenv("REMAT_OPT_CACHE", str(tmp_path))
    torch.use_deterministic_algorithms(True)
    yield Gpu()
    torch.use_deterministic_algorithms(False)


class Attention(nn.Module):
    def forward(self, x):
        heads = x.unflatten(-1, (4, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True)
        return x + mixed.transpose(1, 2).flatten(2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH // 8, batch_first=True)

    def forward(self, x):
        return x * self.lstm(x)[0].mean(-1, keepdim=True).sigmoid()


LAYERS = {
    "dropout": nn.Dropout,
    "batch norm": lambda: nn.Sequential(
        nn.Conv1d(SHAPE[1], SHAPE[1], 3, padding=1), nn.BatchNorm1d(SHAPE[1])
    ),
    "attention": Attention,
    "lstm": Recurrent,
}


class Blocks(nn.Module):
    def __init__(self, kind="dropout", depth=8):
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH), LAYERS[kind]())
                for _ in range(depth)
            )
        )

    def forward(self, x):
        return self.blocks(x).float().square().mean()


def subject(device, kind="dropout"):
    return Blocks(kind).to(device), torch.randn(SHAPE, device=device)


def history(model, x, autocast):
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, enabled=autocast):
            loss = model(x)
        loss.backward()
        seen.append(
            [y.detach().clone() for y in (loss, *model.buffers(), *(p.grad for p in model.parameters()))]
        )
        optimizer.step()
    return seen, torch.rand(1, device=x.device)


def wrapped_like_eager(device, kind, budget, autocast=False, **options):
    (eager, x), model = subject(device, kind), Blocks(kind).to(device)
    model.load_state_dict(eager.state_dict())  # a copy of an LSTM would lose cuDNN's flat weights
    wrapped = rt.wrap(model, budget, **QUICK | options)
    torch.testing.assert_close(history(wrapped, x, autocast), history(eager, x, autocast), rtol=0, atol=0)
    return wrapped


@needs_gpu
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("kind", LAYERS)
def test_results_are_eagers(gpu, kind, autocast):
    wrapped = wrapped_like_eager(gpu.device, kind, "60%", autocast)
    assert is_on_tape(wrapped)
    assert wrapped.plan.overhead > 0


@needs_gpu
@pytest.mark.parametrize("kind", LAYERS)
def test_first_and_later_steps_are_within_the_budget(gpu, kind):
    model, x = subject(gpu.device, kind)
    budget = int(0.7 * gpu.peak(model, x))
    wrapped = rt.wrap(model, budget, **QUICK)
    assert max(gpu.peak(wrapped, x) for _ in range(4)) <= budget
    assert is_on_tape(wrapped)


@needs_gpu
def test_pages_go_to_host_memory(gpu, monkeypatch):
    places, write = [], paging.Pager.write

    def noting(pager, storage):
        page = write(pager, storage)
        places.append(getattr(page._copy, "device", "a file"))
        return page

    monkeypatch.setattr(paging.Pager, "write", noting)
    method = ro.formulations.AdaptiveOffload(recompute=False)
    wrapped_like_eager(gpu.device, "dropout", "50%", method=method, storage="nvme")
    assert set(places) == {CPU}


@needs_gpu
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("where", ["tape", "traced", "files"])
def test_paging_beside_compute_is_like_eager_and_within_its_budget(gpu, channels, where, tmp_path):
    options = {
        "traced": {"constraints": [ro.constraints.NeverPage([])]},
        "files": {"page_directory": tmp_path},
    }
    method = ro.formulations.AdaptiveOffload(recompute=False)
    wrapped = wrapped_like_eager(
        gpu.device, "dropout", "50%", method=method, channels=channels, **options.get(where, {})
    )
    assert any(action == "page_out" for action, _ in wrapped.plan.schedule)
    assert gpu.peak(wrapped, torch.randn(SHAPE, device=gpu.device)) <= wrapped.plan.budget


@needs_gpu
@pytest.mark.parametrize("delayed", ["compute", "writes", "reads"])
def test_a_page_is_right_whichever_stream_is_late(gpu, delayed):
    device = torch.device("cuda", torch.cuda.current_device())
    stream = torch.cuda.current_stream() if delayed == "compute" else paging._stream(device, delayed)
    pager, value = paging.Pager(None, 2), torch.zeros(SHAPE, device=device)
    pager.write(value.untyped_storage()).wait()  # pinning new memory would wait for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
    layout, page = Layout.of(value), pager.write(value.fill_(1).untyped_storage())
    assert page._copy.is_pinned()
    page.wait()
    del value
    torch.full(SHAPE, 2.0, device=device)  # the allocator hands out the same block, here and for the read
    assert layout.view(page.fetch().wait()).eq(1).all()


@needs_gpu
@pytest.mark.parametrize("kind", ["dropout", "attention"])
def test_the_traced_executor_is_like_eager_and_within_its_budget(gpu, kind):
    wrapped = wrapped_like_eager(gpu.device, kind, "60%", reorder=True)
    assert not is_on_tape(wrapped)
    gc.collect()
    assert gpu.peak(wrapped, torch.randn(SHAPE, device=gpu.device)) <= wrapped.plan.budget


@needs_gpu
def test_a_compiled_step_is_like_eager_and_within_its_budget(gpu):
    model, x = subject(gpu.device)
    budget = int(0.7 * gpu.peak(model, x))
    expected = history(copy.deepcopy(model), x, autocast=False)
    wrapped = rt.wrap(model, budget, compile=True, **QUICK)
    torch.testing.assert_close(history(wrapped, x, autocast=False), expected, rtol=1e-3, atol=1e-5)
    assert not is_on_tape(wrapped)
    del expected
    assert gpu.peak(wrapped, x) <= budget


@needs_gpu
def test_a_meta_model_is_traced_with_the_named_devices_kernels(gpu):
    model, x = subject(gpu.device, "attention")
    real = rt.trace(model, x, costs="estimate")
    meta = rt.trace(copy.deepcopy(model).to("meta"), x.to("meta"), device=gpu.device.type)
    assert meta.base_peak == pytest.approx(real.base_peak, rel=0.01)


SWITCHES = """
import torch
from remat_opt.torch import costs
from remat_opt.torch.costs import conditions

torch.cuda.get_device_name = lambda device: "one"
for switch in (
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('highest')",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cudnn.conv.fp32_precision = 'tf32'",
    "torch.backends.cudnn.benchmark = True",
    "torch.backends.cudnn.deterministic = True",
    "torch.backends.cudnn.enabled = False",
    "torch.use_deterministic_algorithms(True)",
    "costs.has_expandable_segments = lambda: 'another'",
    "torch.cuda.get_device_name = lambda device: 'another'",
):
    before = conditions(torch.device("cuda"))
    exec(switch)
    assert conditions(torch.device("cuda")) != before, switch
"""


def test_each_switch_changes_the_key_of_the_costs():
    """In a process of its own, since a mix of the old and new TF32 switches is hard to undo."""
    process = subprocess.run([sys.executable, "-c", SWITCHES], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", ["_scaled_dot_product_efficient_attention", "_efficient_attention"])
def test_efficient_attention_gets_its_seed_and_offset_on_the_host(name):
    func = getattr(torch.ops.aten, f"{name}_backward").default
    names = [argument.name for argument in func._schema.arguments if not argument.kwarg_only]
    args = [Layout(torch.int64, (), (), 0, CUDA)] * len(names)
    moved = costs._with_host_arguments(costs.Kernel(func, args, {})).args
    on_host = [name for name, x in zip(names, moved, strict=True) if x.device == CPU]
    assert on_host == ["philox_seed", "philox_offset"]
    flash = costs.Kernel(torch.ops.aten._scaled_dot_product_flash_attention_backward.default, args, {})
    assert costs._with_host_arguments(flash) == flash


def test_an_operation_that_returns_nothing_is_not_run():
    check = costs.Kernel(torch.ops.aten._assert_async.default, [Layout.of(torch.tensor(True))], {})
    assert costs.measure(check, meter=None).sizes == []


def test_made_up_counts_are_not_checked_against_a_size():
    """On CUDA a failed check ends the context, so no first attempt may fail."""

    class Strict(measuring.Meter):
        def measure(self, *args):
            try:
                return super().measure(*args)
            except RuntimeError as error:
                pytest.fail(str(error))

    counts = Layout.of(torch.tensor([2, 3]))
    with Strict(CPU) as meter:
        costs.measure(
            costs.Kernel(torch.ops.aten.repeat_interleave.Tensor, [counts], {"output_size": 5}), meter
        )


def test_out_of_memory_is_reported_at_once_and_frees_the_inputs():
    inputs = []

    class TooLarge:
        _schema = torch.ops.aten.sin.default._schema

        def __call__(self, x):
            inputs.append(weakref.ref(x))
            raise torch.OutOfMemoryError

    kernel = costs.Kernel(TooLarge(), [Layout.of(torch.empty(4))], {})
    with measuring.Meter(CPU) as meter, pytest.raises(ro.NoPlanError, match="out of memory") as caught:
        costs.measure(kernel, meter)
    assert caught.value.__context__ is None
    assert [x() for x in inputs] == [None]
