"""Running a call by itself, to learn its time and the most memory that it allocates.

The garbage collector is paused for a peak: an older tensor that it freed meanwhile would lower the figure.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from remat_opt._support.garbage import pausing_collection
from remat_opt.errors import NoPlanError
from remat_opt.torch.devices import block_bytes
from remat_opt.torch.generators import Seeds

Run = Callable[[], Any]

_TIMING_SECONDS = 0.005  # a call is repeated for about this long
_MOST_REPEATS = 6


class Measurement(NamedTuple):
    seconds: float
    peak: int  # bytes beyond those allocated at its start
    summary: Any


class Meter:
    """A context for measuring, which leaves the generators and the device's statistics as they were."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._exit = ExitStack()
        self._thread: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def measure(self, name: str, prepare: Callable[[], Run], summarise: Callable[[Any], Any]) -> Measurement:
        """`prepare` makes the inputs and returns the call. `summarise` takes what is kept of its result."""
        return self._apart(name, partial(self._measure, prepare, summarise))

    def peak(self, run: Run) -> int:
        """Of compiled code, which allocates past the dispatcher. An accelerator's peak statistic is reset."""
        return self._apart("a compiled segment", partial(self._compiled_peak, run))

    def _apart(self, name: str, job: Callable[[], Any]) -> Any:
        try:
            if self.device.type != "cpu" or not torch.autograd._profiler_enabled():
                with _disable_current_modes():
                    return job()
            # The CPU allocator reports only to a profiler, and a thread can have only one.
            self._thread = self._thread or self._exit.enter_context(
                ThreadPoolExecutor(1, "remat-opt-meter", torch.init_num_threads)
            )
            return self._thread.submit(job).result()
        except torch.OutOfMemoryError:
            pass  # raised below, once its traceback no longer holds the inputs
        raise NoPlanError(f"The device ran out of memory on {name} alone. A smaller batch needs less.")

    def _compiled_peak(self, run: Run) -> int:
        with torch.no_grad(), torch._C._DisableAutocast():
            if self.device.type == "cpu":
                return _cpu_peak(run)[0]
            run()  # a first call tunes its kernels
            with pausing_collection():
                torch.accelerator.reset_peak_memory_stats(self.device)
                before = torch.accelerator.memory_allocated(self.device)
                run()
            return int(torch.accelerator.max_memory_allocated(self.device) - before)

    def _measure(self, prepare: Callable[[], Run], summarise: Callable[[Any], Any]) -> Measurement:
        on_cpu = self.device.type == "cpu"
        with Seeds(self.device, everything=True).replayed(), torch.no_grad(), torch._C._DisableAutocast():
            run = prepare()
            if not on_cpu:
                run()  # a first call loads kernels, and may try many of them
            peak, result = _cpu_peak(run) if on_cpu else _accelerator_peak(run, self.device)
            summary = summarise(result)
            del result
            times: list[float] = []
            while sum(times) < _TIMING_SECONDS and len(times) < _MOST_REPEATS:
                times.append(_cpu_seconds(run) if on_cpu else _accelerator_seconds(run, self.device))
        return Measurement(min(times), peak, summary)


def _cpu_seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _accelerator_seconds(run: Run, device: torch.device) -> float:
    start, stop = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream = torch.accelerator.current_stream(device)
    start.record(stream)
    run()
    stop.record(stream)
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000


@pausing_collection()
def _cpu_peak(run: Run) -> tuple[int, Any]:
    # Unlike its successor, this profiler belongs to one thread.
    shapes = stack = flops = modules = False
    config = ProfilerConfig(ProfilerState.CPU, shapes, True, stack, flops, modules, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        result = run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    changes = ([event.cpu_memory_usage() for event in events] for events in threads)
    return sum(max(accumulate(each, initial=0)) for each in changes), result


@pausing_collection()
def _accelerator_peak(run: Run, device: torch.device) -> tuple[int, Any]:
    with _Requests(device) as requests:
        result = run()
    return requests.peak, result


class _Requests(TorchDispatchMode):
    """Bounds the peak by what each kernel requests in all, since the peak statistic cannot be restored."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.peak = device, 0
        self._start = self._bytes("current")

    def _bytes(self, counter: str) -> int:
        """With the most padding that the large blocks may have. "allocated" never falls."""
        stats = torch.accelerator.memory_stats(self._device)
        padding = block_bytes(2**21, self._device) - 2**21
        large_blocks = stats.get(f"allocation.large_pool.{counter}", 0)
        return int(stats.get(f"requested_bytes.all.{counter}", 0) + padding * large_blocks)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        held, before = self._bytes("current") - self._start, self._bytes("allocated")
        result = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, held + self._bytes("allocated") - before)
        return result
