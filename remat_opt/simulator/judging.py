"""Judging a replay against `Limits`."""

from bisect import bisect_left
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from remat_opt._support.units import format_exact_bytes
from remat_opt.core.graph import Bools, Ints
from remat_opt.core.limits import Cap, Limits, Phase
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, PAGE_OUT

if TYPE_CHECKING:
    from remat_opt.simulator.replay import Replay


class Breach(NamedTuple):
    step: int
    reason: str
    limit: Cap | Phase | int  # a number is a tensor that is to be kept


class _Steps(NamedTuple):
    actions: np.ndarray
    tensors: Ints
    first_run_at: Ints  # by operation


def first_breach(limits: Limits, replay: "Replay") -> Breach | None:
    """For a schedule that runs to its end."""
    if not (limits.caps or limits.kept or limits.phases):
        return None
    actions, tensors = replay.schedule._arrays(limits.graph.ids)
    computes = np.flatnonzero(actions == COMPUTE)
    first_runs = computes[np.unique(tensors[computes], return_index=True)[1]]
    steps = _Steps(actions, tensors, np.pad(first_runs, (limits.graph.stored_count, 0)))
    breaches = [
        _over_cap(limits, replay, steps),
        _freed_early(limits, steps),
        _over_phase_budget(limits, replay, steps),
    ]
    return min(filter(None, breaches), key=lambda breach: breach.step, default=None)


def _over_cap(limits: Limits, replay: "Replay", steps: _Steps) -> Breach | None:
    used, graph = limits.use_of_caps(replay._runs - 1, replay._page_outs), limits.graph
    if not (used > limits.matrix.at_most).any():
        return None
    is_counted = np.isin(steps.actions, (COMPUTE, PAGE_OUT))
    is_counted[steps.first_run_at] = False
    counted, tensors = np.flatnonzero(is_counted), steps.tensors[is_counted]
    runs = np.where(
        steps.actions[counted] == COMPUTE, graph.arrays.producer[tensors], graph.operation_count + tensors
    )

    def broken_by(last: int) -> Bools:
        counts = np.bincount(runs[: last + 1], minlength=graph.operation_count + len(graph.ids))
        return limits.use_of_caps(*np.split(counts, [graph.operation_count])) > limits.matrix.at_most

    last = bisect_left(range(len(runs)), True, key=lambda last: bool(broken_by(last).any()))
    cap = limits.caps[number := int(broken_by(last).argmax())]
    what = " and ".join(name for name, some in (("reruns", cap.reruns), ("page-outs", cap.page_outs)) if some)
    reason = f"its {what} come to {used[number]:.10g} in all, over {cap.at_most:.10g}"
    return Breach(int(counted[last]), reason, cap)


def _freed_early(limits: Limits, steps: _Steps) -> Breach | None:
    if not limits.kept:
        return None
    actions, tensors, first_run_at = steps
    until = limits.kept_until(first_run_at, len(actions))
    early = ((actions == FREE) | (actions == PAGE_IN)) & (np.arange(len(actions)) < until[tensors])
    step = int(early.argmax())
    is_stored = limits.graph.home[tensors[step]] >= 0
    reason = (
        "the tensor is not resident throughout" if is_stored else "the tensor is freed before its last read"
    )
    return Breach(step, reason, int(tensors[step])) if early[step] else None


def _over_phase_budget(limits: Limits, replay: "Replay", steps: _Steps) -> Breach | None:
    if not limits.phases:
        return None
    fixed_ram, timeline = replay._problem.graph.fixed_ram, replay.timeline
    room, _ = limits.capacities(replay.peak_ram - fixed_ram, steps.first_run_at, len(timeline))
    step = int((timeline > fixed_ram + room).argmax())
    used, budget = int(timeline[step]), fixed_ram + int(room[step])
    if used <= budget:
        return None
    reason = f"RAM reaches {format_exact_bytes(used)}, over {format_exact_bytes(budget)}"
    return Breach(step, reason, limits.tightest_phase_at(step, steps.first_run_at))
