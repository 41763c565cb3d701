"""Between sequences of runs and what is resident at chosen first runs, the points."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, Schedule
from remat_opt.encodings.bursts import burst_for
from remat_opt.encodings.runs import first_runs
from remat_opt.encodings.stored import needed_at_end
from remat_opt.simulator.kernel import resident_at_start


class AtPoint(NamedTuple):
    resident: set[int]
    reruns: set[int]  # from here to the next point
    paged_in: set[int]


def runs_through_points(
    problem: Problem,
    resident_at: Mapping[int, Set[int]],
    paged_in: Set[tuple[int, int]],
    droppable: Sequence[bool],
    recompute: bool,
    order: Sequence[int],
) -> Ints:
    """The first runs in `order`, dropping at each point all that is not to be resident there.

    A dropped tensor comes back as late as it can: by a page-in if `paged_in` holds (the point before,
    the tensor), and otherwise by a rerun. One that can do neither stays.
    """
    count, start = problem.operation_count, problem.indexed.stored_count - 1
    may_rerun = (problem.limits.may_rerun & recompute).tolist()
    runs: list[int] = []
    resident: set[int] = set()
    stage = -1

    def bring_back(tensors: Collection[int]) -> None:
        for operation in burst_for(problem, tensors, needs_rerun):
            page_in(problem.inputs[operation])
            runs.append(operation)
            resident.update(problem.results[operation])
        page_in(tensors)

    def is_missing(tensor: int) -> bool:
        return droppable[tensor] and tensor not in resident

    def needs_rerun(tensor: int) -> bool:
        return is_missing(tensor) and (stage, tensor) not in paged_in and may_rerun[problem.producer[tensor]]

    def page_in(tensors: Collection[int]) -> None:
        for tensor in sorted(tensors):
            if is_missing(tensor) and (stage, tensor) in paged_in:
                runs.append(problem.indexed.page_in(tensor))
                resident.add(tensor)

    has_run = [False] * (count + 1)
    for operation in [*order, count]:
        needs: Collection[int] = problem.inputs[operation]
        if operation in resident_at:
            needs = {i for i in resident_at[operation] if has_run[problem.producer[i]]}.union(needs)
        if operation == count:
            needs = {*needs, *(problem.indexed.last_version[i] for i in resident_at.get(start, ()))}
        if any(map(is_missing, needs)):
            bring_back(needs)
        if operation in resident_at:
            resident, stage = set(needs), operation
        resident.update(problem.results[operation])
        if operation == stage == start:  # of the stored tensors, even the last is there only if chosen
            resident = set(resident_at[start])
        runs.append(operation)
        has_run[operation] = True
    return np.array(runs[:-1], np.int64)


def read_points(problem: Problem, runs: Ints, points: Collection[int]) -> dict[int, AtPoint]:
    """What a sequence of runs does at each point."""
    count = problem.operation_count
    is_first = first_runs(problem, runs)
    seen, wanted = {}, set(points)
    live, reruns, paged_in = set(needed_at_end(problem, runs)), set[int](), set[int]()
    for run, first in zip([count, *runs[::-1].tolist()], [True, *is_first[::-1].tolist()], strict=True):
        if not first and (tensor := problem.indexed.paged_tensor(run)) is not None:
            live.discard(tensor)
            paged_in.add(tensor)
            continue
        live.update(problem.inputs[run])
        if not first:
            reruns.add(run)
        elif run in wanted:
            made = problem.results[run] if run >= problem.indexed.stored_count else ()
            seen[run] = AtPoint(live.union(made), reruns, paged_in)
            reruns, paged_in = set(), set()
        live.difference_update(problem.results[run])
    return seen


def with_waiting_buffers(
    problem: Problem, schedule: Schedule, seen: Mapping[int, AtPoint]
) -> dict[int, AtPoint]:
    """With all that the schedule holds at each point, which on channels is more than its runs need."""
    actions, tensors = schedule._arrays(problem.indexed.ids)
    resident = set(np.flatnonzero(resident_at_start(problem.arrays, actions, tensors)).tolist())
    held = {problem.indexed.stored_count - 1: set(resident)}
    for action, tensor in zip(actions.tolist(), tensors.tolist(), strict=True):
        if action == FREE:
            resident.remove(tensor)
        elif action == PAGE_IN:
            resident.add(tensor)
        elif action == COMPUTE:
            resident.update(problem.results[operation := problem.producer[tensor]])
            if operation in seen and operation not in held:
                held[operation] = set(resident)
            resident.difference_update(problem.indexed.replaced.get(operation, ()))
    return {point: at._replace(resident=held.get(point, resident)) for point, at in seen.items()}
