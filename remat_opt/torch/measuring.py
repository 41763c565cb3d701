"""Running a call by itself, to learn its time and the most memory that it allocates.

The garbage collector is paused for a peak: an older tensor that it freed meanwhile would lower the figure.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from remat_opt._support.garbage import pausing_collection
from remat_opt.errors import NoPlanError
from remat_opt.torch.conditions import neutral
from remat_opt.torch.generators import Seeds
from remat_opt.torch.private.allocator import cpu_peak, is_profiling, keep_busy

Run = Callable[[], Any]

_TIMING_SECONDS = 0.005  # a call is repeated for about this long
_MOST_REPEATS = 6
_HEAD_START = 3  # times a call's launches, for which the device is kept busy while they are queued


class Measurement(NamedTuple):
    seconds: float  # of its kernels
    peak: int  # bytes beyond those allocated at its start
    summary: Any
    launch: float = 0.0  # the host's seconds, where the kernels run beside it


class Meter:
    """A context for measuring, which leaves the generators as they were."""

    def __init__(self, device: torch.device, least_repeats: int = 1) -> None:
        self.device, self._least = device, partial(_least, least_repeats)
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
        return int(self._apart("a compiled segment", lambda: self._peak(run)[0]))

    def _apart(self, name: str, job: Callable[[], Any]) -> Any:
        def neutrally() -> Any:
            with neutral(), Seeds(self.device, everything=True).replayed():
                return job()

        try:
            if self.device.type != "cpu" or not is_profiling():
                return neutrally()
            # A thread can have only one profiler.
            self._thread = self._thread or self._exit.enter_context(
                ThreadPoolExecutor(1, "remat-opt-meter", torch.init_num_threads)
            )
            return self._thread.submit(neutrally).result()
        except torch.OutOfMemoryError:
            pass  # raised below, once its traceback no longer holds the inputs
        raise NoPlanError(f"The device ran out of memory on {name} alone. A smaller batch needs less.")

    @pausing_collection()
    def _peak(self, run: Run) -> tuple[int, Any]:
        if self.device.type == "cpu":
            return cpu_peak(run)
        run()  # a first call loads kernels, and may try many of them
        before = start_peak(self.device)
        result = run()
        return peak_since(before, self.device), result

    def _measure(self, prepare: Callable[[], Run], summarise: Callable[[Any], Any]) -> Measurement:
        run = prepare()
        peak, result = self._peak(run)
        summary = summarise(result)
        del result
        seconds = self._least(partial(_host_seconds, run))
        if self.device.type == "cpu":
            return Measurement(seconds, peak, summary)
        kernels = self._least(partial(_kernel_seconds, run, self.device, seconds))
        return Measurement(kernels, peak, summary, launch=seconds)


def start_peak(device: torch.device) -> int:
    """An accelerator tells a true peak only by its statistic, so this resets it. Returns the bytes in use."""
    torch.accelerator.reset_peak_memory_stats(device)
    return int(torch.accelerator.memory_allocated(device))


def peak_since(before: int, device: torch.device) -> int:
    return int(torch.accelerator.max_memory_allocated(device)) - before


def _least(repeats: int, timer: Callable[[], float]) -> float:
    times: list[float] = []
    while len(times) < repeats or (sum(times) < _TIMING_SECONDS and len(times) < _MOST_REPEATS):
        times.append(timer())
    return min(times)


def _host_seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _kernel_seconds(run: Run, device: torch.device, launch: float) -> float:
    """The launches are queued behind a busy device, so that the events enclose the kernels with no gaps."""
    start, stop = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream = torch.accelerator.current_stream(device)
    keep_busy(device, _HEAD_START * launch)
    start.record(stream)
    run()
    stop.record(stream)
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000
