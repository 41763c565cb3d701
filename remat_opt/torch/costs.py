"""The time and workspace of each operation: measured on the device and cached, or estimated."""

import hashlib
import os
import platform
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from remat_opt.core.graph.roofline import LAUNCH_SECONDS, estimate_seconds
from remat_opt.errors import NoPlanError, TraceError
from remat_opt.torch.cache import cache_folder, read_cached, write_cached
from remat_opt.torch.measuring import Meter, Run
from remat_opt.torch.private.allocator import has_expandable_segments
from remat_opt.torch.private.operators import schema_of
from remat_opt.torch.private.tensors import trees
from remat_opt.torch.tensors import Layout, storage_bytes, tensors_in

Dimensions = tuple[int, ...]

_CPU = torch.device("cpu")
_HOST_ARGUMENTS = ("philox_seed", "philox_offset")  # memory-efficient attention reads them on the CPU
# They choose kernels, or the size of workspaces and blocks.
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUDNN_CONV_WSCAP_DBG",
    "ONEDNN_MAX_CPU_ISA",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)


class Cost(NamedTuple):
    seconds: float
    workspace: int
    sizes: list[int]  # of its results; a real kernel may allocate more, or less, than a fake one
    gradients: Any = None  # for a step of the backward pass, how its results are laid out
    launch: float = 0.0  # the host's seconds, on an accelerator


class Kernel(NamedTuple):
    """A call of an operation, with a `Layout` for each tensor that may be made up."""

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def mapped(self, convert: Any) -> tuple[Any, Any]:
        """The arguments and keyword arguments, with each layout converted."""
        values, is_leaf = (tuple(self.args), dict(self.kwargs)), lambda x: isinstance(x, Layout | torch.Size)
        return trees.tree_map(lambda x: convert(x) if isinstance(x, Layout) else x, values, is_leaf=is_leaf)


def estimate(kernel: Kernel, result: Any) -> Cost:
    """By a roofline. `result` needs no values."""
    args, kwargs = kernel.mapped(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    count = flop_registry.get(getattr(kernel.func, "overloadpacket", None))
    flops = count(*args, **kwargs, out_val=result) if count else 0
    if "flash_attention_for_cpu" in str(kernel.func):  # PyTorch has no count for it
        backward = "backward" in str(kernel.func)
        flops = (10 if backward else 4) * args[backward].numel() * args[backward + 1].shape[-2]
    moved = sum(x.nbytes for x in tensors_in((args, kwargs, result)))
    return Cost(LAUNCH_SECONDS + estimate_seconds(flops, moved), 0, _sizes(result))


def measure(kernel: Kernel, meter: Meter) -> Cost:
    """On made-up values, for a trace. One that may reject them is not run: that can end a CUDA context."""
    name, schema = str(kernel.func), schema_of(kernel.func)
    if not schema.returns or any("pivots" in x.name for x in schema.arguments):
        return Cost(LAUNCH_SECONDS, 0, [])
    if kernel.func is torch.ops.aten.repeat_interleave.Tensor:  # it checks the sum of its counts likewise
        kernel = kernel._replace(kwargs={})
    for integers in (0, 1):  # zero is a safe index, and one a safe divisor
        try:
            seconds, peak, sizes, launch = meter.measure(name, partial(_prepare, kernel, integers), _sizes)
        except NoPlanError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
        else:
            return Cost(seconds, max(0, peak - sum(sizes)), sizes, None, launch)
    raise TraceError(f"{kernel.func} cannot be measured ({cause}). Pass costs='estimate'.")


def _prepare(kernel: Kernel, integers: int) -> Run:
    args, kwargs = _with_host_arguments(kernel).mapped(lambda x: x.made_up(integers))
    if kwargs.get("generator") is not None:
        kwargs["generator"] = kwargs["generator"].clone_state()

    def run() -> Any:
        with torch.enable_grad():  # oneDNN's LSTM saves its gates only then
            return kernel.func(*args, **kwargs)

    return run


def _with_host_arguments(kernel: Kernel) -> Kernel:
    if "efficient_attention" not in str(kernel.func):
        return kernel
    names = (argument.name for argument in schema_of(kernel.func).arguments)
    args = [
        x._replace(device=_CPU) if name in _HOST_ARGUMENTS and isinstance(x, Layout) else x
        for name, x in zip(names, kernel.args, strict=False)
    ]
    return kernel._replace(args=args)


def _sizes(result: Any) -> list[int]:
    return [storage_bytes(tensor) for tensor in tensors_in(result) if tensor.layout == torch.strided]


class CostTable:
    """Measurements on one device, by family and dimensions. The calls of a family differ only in size.

    It outlives the model, so it takes only PyTorch's own operations: other code may change under its name.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._families = _read_table(path)
        self._changed = False

    def family(self, name: str) -> Mapping[Dimensions, Cost]:
        return self._families.get(name, {})

    def add(self, family: str, dimensions: Dimensions, cost: Cost) -> None:
        self._families[family] = {**self.family(family), dimensions: cost}
        self._changed = True

    def save(self) -> None:
        if self._changed:
            # Another process may have added some.
            families = (*_read_table(self._path).items(), *self._families.copy().items())
            rows = [[family, size, *cost] for family, costs in families for size, cost in costs.items()]
            write_cached(self._path, list({(row[0], row[1]): row for row in rows}.values()))
            self._changed = False


def cost_table(device: torch.device) -> CostTable:
    """The table for the device as it is set up now."""
    return _table(device.type, conditions(device), cache_folder())


@cache
def _table(kind: str, setup: tuple[object, ...], folder: Path) -> CostTable:
    return CostTable(folder / f"costs-{kind}-{hashlib.sha256(repr(setup).encode()).hexdigest()[:16]}.json")


def conditions(device: torch.device) -> tuple[object, ...]:
    """All that decides which kernel runs, how fast, and in how much memory."""
    backends = torch.backends
    variables = tuple((name, os.environ.get(name)) for name in _VARIABLES)
    common = (variables, torch.__version__, torch.are_deterministic_algorithms_enabled())
    if device.type == "cpu":
        processor = (platform.node(), backends.cpu.get_cpu_capability(), torch.get_num_threads())
        return (*common, *processor, backends.mkldnn.enabled)
    name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    precision = (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)
    cudnn = (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic)
    return (*common, name, *precision, *cudnn, has_expandable_segments())


def _read_table(path: Path) -> dict[str, dict[Dimensions, Cost]]:
    families: dict[str, dict[Dimensions, Cost]] = {}
    for family, dimensions, *cost in read_cached(path) or ():
        families.setdefault(family, {})[tuple(dimensions)] = Cost(*cost)
    return families
