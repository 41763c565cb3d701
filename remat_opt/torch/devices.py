"""What a budget has to know about a device: its allocator's habits, and how much it has free."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from remat_opt._support.heap import LEAST_REAL_BUDGET
from remat_opt.errors import TraceError
from remat_opt.torch.private.allocator import has_expandable_segments

_MIB = 2**20
_CUDA_BLOCK = 512
_MOST_CUBLAS, _MOST_CUBLAS_LT = 32 * _MIB, _MIB  # by default, for a PyTorch that cannot be asked
_THREADS = 2  # of the forward pass and of the backward pass
_LEAST_PROBE = 16 * _MIB  # a smaller request finds a gap
_MOST_PIECES = 8
_streams: defaultdict[torch.device, set[object]] = defaultdict(set)
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The device whose memory the budget is for: the accelerator, if any tensor is on one."""
    accelerators = {device for device in {x.device for x in tensors} if device.type not in ("cpu", "meta")}
    if len(accelerators) > 1:
        raise TraceError(
            "The model spans several devices, and a budget is for one. Wrap each part by itself."
        )
    return accelerators.pop() if accelerators else torch.device("cpu")


def block_bytes(requested: int, device: torch.device) -> int:
    """The most that the allocator hands out for a request."""
    if device.type != "cuda":
        return requested
    rounded = -(-requested // _CUDA_BLOCK) * _CUDA_BLOCK
    # A large block is split only if over 1 MiB would be left.
    return rounded + _MIB * (rounded > _MIB and not has_expandable_segments())


def note_stream(device: torch.device, stream: object) -> None:
    _streams[device].add(stream)


def library_bytes(device: torch.device) -> int:
    """What cuBLAS and cuBLASLt take from the allocator, for each thread and stream, and never return."""
    if device.type != "cuda":
        return 0
    backend = torch.backends.cuda
    if hasattr(backend, "cublas_workspace_size") and torch.cuda.is_available():
        sizes = backend.cublas_workspace_size(), backend.cublaslt_workspace_size()
    else:
        asked = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        sizes = max(_MOST_CUBLAS, sum(1024 * int(a) * int(b) for a, b in asked)), _MOST_CUBLAS_LT
    streams = max([1, *(len(seen) for each, seen in _streams.items() if device.index in (None, each.index))])
    return _THREADS * streams * sum(block_bytes(size, device) for size in sizes)


def counts_real_ram(device: torch.device, budget: float | None) -> bool:
    """Whether a budget is to hold for the whole process. A smaller one is lost beside the libraries."""
    return device.type == "cpu" and budget is not None and LEAST_REAL_BUDGET <= budget < math.inf


def is_tuned(device: torch.device) -> bool:
    """Whether cuDNN picks each convolution's algorithm by timing them."""
    return device.type == "cuda" and torch.backends.cudnn.benchmark


def can_allocate(size: int, piece: int, device: torch.device) -> bool:
    """In pieces of about that size. It asks, since free memory may be in fragments. A CPU never refuses."""
    try:
        if device.type != "cpu" and size >= _LEAST_PROBE:
            piece = max(piece, size // _MOST_PIECES)
            _held = [torch.UntypedStorage(min(piece, size - x), device=device) for x in range(0, size, piece)]
    except torch.OutOfMemoryError:
        return False
    return True


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate."""
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *_container_room()])
    backend = torch.get_device_module(device)
    if device.type == "mps":
        return int(backend.recommended_max_memory() - backend.current_allocated_memory())
    free, total = backend.mem_get_info(device)
    allocated = backend.memory_allocated(device)
    allowed = total * backend.get_per_process_memory_fraction(device) if device.type == "cuda" else total
    return int(min(free + backend.memory_reserved(device), allowed) - allocated)


def _container_room() -> list[int]:
    """What a Linux container's limit leaves. Its usage counts cached files, which give way."""
    for limit, usage in _CGROUP_FILES:
        try:
            room = int((_CGROUP / limit).read_text()) - int((_CGROUP / usage).read_text())
            counters = (_CGROUP / usage).with_name("memory.stat").read_text().split()
            return [room + int(counters[counters.index("inactive_file") + 1])]
        except (OSError, ValueError):  # no such controller, or the limit is "max"
            continue
    return []
