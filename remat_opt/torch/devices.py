"""What a budget has to know about a device: its allocator's habits, and how much it has free."""

import os
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from remat_opt.errors import TraceError

_MIB = 2**20
_CUDA_BLOCK = 512
_CUBLAS_BYTES = 2 * 32 * _MIB  # a workspace for the forward thread and one for the backward thread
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


def allocator_settings() -> str:
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""


def block_bytes(requested: int, device: torch.device) -> int:
    """The most that the allocator hands out for a request."""
    if device.type != "cuda":
        return requested
    rounded = -(-requested // _CUDA_BLOCK) * _CUDA_BLOCK
    # A large block is split only if over 1 MiB would be left.
    is_padded = rounded > _MIB and "expandable_segments:True" not in allocator_settings()
    return rounded + _MIB * is_padded


def library_bytes(device: torch.device) -> int:
    """What the device's libraries take from the allocator and never return."""
    return _CUBLAS_BYTES if device.type == "cuda" else 0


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
