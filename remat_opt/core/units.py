"""Noticing that a graph's costs are not the seconds that a storage takes them for."""

import warnings

from remat_opt.core.problem import Problem

# The time to write every tensor once, over the time to compute them all.
_LEAST_RATIO = 2e-5  # a tenth of that of a Cortex-M0 with an SD card
_FAST_STORAGE, _LONG_STEP = 1e9, 60.0  # bytes a second, and seconds: such a machine takes no such steps


def warn_of_missing_unit(problem: Problem) -> None:
    storage, seconds = problem.rules.storage, problem.graph.base_cost
    if storage is None or storage._states_unit or not seconds:
        return
    writing = float(problem.durations.page_out.sum())
    is_long = storage.write_bandwidth >= _FAST_STORAGE and seconds > max(_LONG_STEP, 10 * writing)
    if is_long or writing < _LEAST_RATIO * seconds:
        warnings.warn(
            f"The graph states no unit, so its costs are taken as seconds: {seconds:,.6g} s to run it, "
            f"and {writing:.3g} s to write all its tensors. That makes paging look free. Give the graph or "
            "the storage a seconds_per_cost (--seconds-per-cost): 1e-9 for nanoseconds, or 1 for seconds.",
            stacklevel=5,
        )
