"""Judging a replay against `Limits`."""

import numpy as np

from remat_opt._support.units import format_exact_bytes
from remat_opt.core.constraint import Fault
from remat_opt.core.graph import Ints
from remat_opt.core.limits import Limits
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_OUT
from remat_opt.simulator import Replay


def first_fault(limits: Limits, replay: Replay) -> Fault | None:
    """For a schedule that runs to its end."""
    actions, tensors = replay.schedule._arrays(limits.graph.ids)
    computes = np.flatnonzero(actions == COMPUTE)
    first_run_at = computes[np.unique(tensors[computes], return_index=True)[1]]
    faults = [
        _over_cap(limits, replay, first_run_at),
        _freed_early(limits, replay, first_run_at),
        _over_phase_budget(limits, replay, first_run_at),
    ]
    return min(filter(None, faults), key=lambda fault: fault.step or 0, default=None)


def _over_cap(limits: Limits, replay: Replay, first_run_at: Ints) -> Fault | None:
    used = limits.use_of_caps(replay._runs - 1, replay._page_outs)
    broken = np.flatnonzero(used > limits.matrix.at_most).tolist()
    if not broken:
        return None
    graph, cap = limits.graph, limits.caps[broken[0]]
    weights = np.zeros((2, len(graph.ids)))
    weights[0, graph.arrays.result_start[list(cap.reruns)]] = list(cap.reruns.values())
    weights[1, list(cap.page_outs)] = list(cap.page_outs.values())
    actions, tensors = replay.schedule._arrays(graph.ids)
    added = weights[0, tensors] * (actions == COMPUTE) + weights[1, tensors] * (actions == PAGE_OUT)
    added[first_run_at] = 0
    step = int((np.cumsum(added) > limits.matrix.at_most[broken[0]]).argmax())
    counted = " and ".join(
        name for name, some in (("reruns", cap.reruns), ("page-outs", cap.page_outs)) if some
    )
    return Fault(f"its {counted} come to {used[broken[0]]:.10g} in all, over {cap.at_most:.10g}").at(step)


def _freed_early(limits: Limits, replay: Replay, first_run_at: Ints) -> Fault | None:
    if not limits.kept:
        return None
    actions, tensors = replay.schedule._arrays(limits.graph.ids)
    until = limits.kept_until(first_run_at, len(actions))
    early = (actions == FREE) & (np.arange(len(actions)) < until[tensors])
    return Fault("the tensor is freed before its last read").at(int(early.argmax())) if early.any() else None


def _over_phase_budget(limits: Limits, replay: Replay, first_run_at: Ints) -> Fault | None:
    if not limits.phases:
        return None
    fixed_ram, timeline = replay._problem.graph.fixed_ram, replay.timeline
    room, _ = limits.capacities(replay.peak_ram - fixed_ram, first_run_at, len(timeline))
    step = int((timeline > fixed_ram + room).argmax())
    used, budget = int(timeline[step]), fixed_ram + int(room[step])
    if used <= budget:
        return None
    return Fault(f"RAM reaches {format_exact_bytes(used)}, over {format_exact_bytes(budget)}").at(step)
