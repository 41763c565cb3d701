"""Measuring the most memory that a call allocates."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch

from remat_opt.errors import TraceError

_LABEL = "remat_opt::measured"


def peaks_of(calls: Iterable[Callable[[], object]], device: torch.device) -> list[int]:
    """For each call, the most bytes allocated at once beyond those at its start."""
    if device.type != "cpu":
        return [_accelerator_peak(call, device) for call in calls]
    if torch.autograd._profiler_enabled():
        raise TraceError(
            "Operations cannot be measured while a profiler runs. Run one step before starting it."
        )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it logs each start and stop
    # The CPU allocator keeps no statistics, but reports to the profiler.
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        for call in calls:
            with torch.autograd.profiler.record_function(_LABEL):
                call()
            del call  # and its inputs, before the next call's are made
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event for event in events if event.name() == "[memory]"]
    times = [event.start_ns() for event in changes]
    peaks = []
    for span in (event for event in events if event.name() == _LABEL):
        during = changes[bisect_left(times, span.start_ns()) : bisect_right(times, span.end_ns())]
        peaks.append(max(accumulate((event.nbytes() for event in during), initial=0)))
    return peaks


def _accelerator_peak(call: Callable[[], object], device: torch.device) -> int:
    torch.accelerator.reset_peak_memory_stats(device)
    start = torch.accelerator.memory_allocated(device)
    call()
    return torch.accelerator.max_memory_allocated(device) - start
