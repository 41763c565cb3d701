"""Questions for the allocators and the streams that have no public answer, or no quick one."""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def cpu_peak(run: Callable[[], Any]) -> tuple[int, Any]:
    """The CPU allocator reports only to a profiler. Unlike its successor, this one belongs to one thread."""
    shapes = stack = flops = modules = False
    config = ProfilerConfig(ProfilerState.CPU, shapes, True, stack, flops, modules, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        result = run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    changes = ([event.cpu_memory_usage() for event in events] for events in threads)
    return sum(max(accumulate(each, initial=0)) for each in changes), result


@functools.cache
def has_expandable_segments() -> bool:
    """As CUDA's allocator has read its settings, which two variables and a function can give."""
    if not torch.cuda.is_available() or torch.cuda.get_allocator_backend() != "native":
        return False
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"])


def stream_reader(device: torch.device) -> Callable[[], Any] | None:
    """A function that tells the device's current stream. The public one builds an object each time."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return functools.partial(torch._C._cuda_getCurrentRawStream, index)
    return None if device.type == "cpu" else functools.partial(torch.accelerator.current_stream, device)


def keep_busy(device: torch.device, seconds: float) -> None:
    """Queue a kernel that only waits, so that later launches pile up behind it."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(int(seconds * 2e9))  # cycles, at a clock that few devices exceed
