"""Staged schedules, in which each stage reruns some operations, in order, before its first run."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from remat_opt.core.graph import Bools, Ints
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.encodings.runs import first_runs, runs_of
from remat_opt.encodings.slack import Steps
from remat_opt.encodings.stored import needed_at_end, without_stand_ins


class Stage(NamedTuple):
    kept: set[int]  # the tensors resident when it starts
    runs: set[int]
    paged_out: set[int]  # as soon as they are resident
    paged_in: set[int]  # at its end


def empty_stages(count: int) -> list[Stage]:
    return [Stage(set(), set(), set(), set()) for _ in range(count)]


def stages_of(problem: Problem, schedule: Schedule) -> list[Stage]:
    """Cut a schedule after each first run. A closing stage follows, and one that only keeps the outputs."""
    count = problem.operation_count
    stages = empty_stages(count + 2)
    runs = runs_of(problem, schedule)
    live, stage = set(needed_at_end(problem, runs)), count
    stages[-1].kept.update(live)
    paged_in: set[int] = set()  # for this stage, and so at the end of the one before
    for run, is_first in zip(runs[::-1].tolist(), first_runs(problem, runs)[::-1].tolist(), strict=True):
        if is_first:
            stages[stage].kept.update(live)
            stage -= 1
            stages[stage].paged_in.update(paged_in)
            live, paged_in = live - paged_in, set()
        if (tensor := problem.indexed.paged_tensor(run)) is None:
            stages[stage].runs.add(run)
            live.difference_update(problem.results[run])
            live.update(problem.inputs[run])
            continue
        if (written := problem.indexed.written_for(tensor)) is not None:
            stages[problem.producer[written]].paged_out.add(written)
        if stage == count and not stages[stage].runs:  # an output that comes back last of all
            stages[stage].paged_in.add(tensor)
            live.discard(tensor)
        else:
            paged_in.add(tensor)
    return stages


def schedule_from_stages(problem: Problem, stages: list[Stage]) -> Schedule:
    """Follow the stages to the letter: a tensor that the next stage keeps stays, read or not."""
    ids = problem.indexed.ids
    steps: list[tuple[str, int | str]] = []
    resident: set[int] = set()

    def write(action: str, tensors: Iterable[int]) -> None:
        steps.extend((action, ids[tensor]) for tensor in sorted(tensors))

    def free(tensors: Iterable[int]) -> None:
        present = resident.intersection(tensors)
        write("free", present)
        resident.difference_update(present)

    for t, (stage, following) in enumerate(pairwise(stages)):
        made = {tensor for operation in stage.runs for tensor in problem.results[operation]}
        staying = following.kept - stage.paged_in
        last_use = last_uses(problem, stage.runs)
        write("page_out", stage.paged_out - made)
        free((resident - staying - last_use.keys()) | {i for i in made if not must_keep(problem, t, i)})
        for operation in sorted(stage.runs):
            results = problem.results[operation]
            write("compute", results[:1])
            resident.update(results)
            write("page_out", stage.paged_out.intersection(results))
            touched = (*problem.inputs[operation], *results)
            free(tensor for tensor in touched if last_use[tensor] == operation and tensor not in staying)
        write("page_in", stage.paged_in)
        resident.update(stage.paged_in)
    return Schedule._from_arrays(*without_stand_ins(problem, Steps(*Schedule(steps)._arrays(ids))), ids)


def must_keep(problem: Problem, stage: int, tensor: int) -> bool:
    """Whether a constraint has the tensor resident from before the stage to its first run."""
    return (
        tensor in problem.limits.kept and problem.producer[tensor] < stage <= problem.arrays.last_read[tensor]
    )


def last_uses(problem: Problem, operations: Iterable[int]) -> dict[int, int]:
    """For each tensor that these operations read or make, the last one that does."""
    return {
        tensor: operation
        for operation in sorted(operations)
        for tensor in (*problem.inputs[operation], *problem.results[operation])
    }


def runs_from_kept(problem: Problem, kept: Bools) -> Ints:
    """The cheapest runs by which each stage t starts with the tensors `kept[t]` resident.

    A tensor that cannot be made again stays from its first run, kept or not.
    """
    count = problem.operation_count
    graph, may_rerun = problem.arrays, problem.limits.may_rerun
    # By tensor, and then by stage: a stage wants what the next one starts with, and what its runs read.
    absent = ~kept[: count + 1].T
    wanted = np.vstack([kept[1 : count + 1], graph.output]).T.copy()
    runs = np.eye(count, count + 1, dtype=np.bool_)
    for operation in reversed(range(count)):
        if may_rerun[operation]:
            for tensor in problem.results[operation]:
                runs[operation, operation:] |= wanted[tensor, operation:] & absent[tensor, operation:]
        for tensor in problem.inputs[operation]:
            wanted[tensor] |= runs[operation]
    return np.ascontiguousarray(np.nonzero(runs.T)[1])
