"""Schedules as sequences of runs.

The runs decide the rest: each read is served by the latest run that made its tensor, and a tensor
is freed after the last read it serves. No schedule with the same runs costs less or peaks lower, but on
channels, where the transfers are then moved to hide them.
"""

import numpy as np
from numpy.typing import NDArray

from remat_opt._support.jit import inner, kernel
from remat_opt.core.graph import Bools, GraphArrays, Ints
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, PAGE_OUT, Schedule
from remat_opt.encodings.retiming import retimed
from remat_opt.encodings.slack import Steps
from remat_opt.encodings.stored import closed, without_stand_ins


def given_runs(problem: Problem) -> Ints:
    """Every operation once, in the given order."""
    return np.arange(problem.operation_count, dtype=np.int64)


def schedule_from_runs(problem: Problem, runs: Ints) -> Schedule:
    """Drop the reruns that serve nothing, and add the frees and page-outs."""
    graph = problem.arrays
    live, paged = graph.output.copy(), np.zeros(len(graph.size), np.bool_)
    runs = closed(problem, runs, live, paged)
    room = int(most_steps(graph)[runs].sum())
    actions, nodes = np.empty(room, np.int8), np.empty(room, np.int64)
    kept_until = np.full(len(graph.size), -1, np.int64)
    if problem.limits.kept:
        kept_until = problem.limits.kept_until(first_run_positions(problem, runs), len(runs))
        live[graph.last_version] |= problem.limits.is_kept[graph.last_version]
    first = first_runs(problem, runs)
    start = _write_steps(graph, runs, first, kept_until, live, paged, Steps(actions, nodes))
    written = Steps(actions[start:].copy(), nodes[start:].copy())
    if problem.rules.channels is not None and paged.any():
        written = retimed(problem, written, runs[first])
    return Schedule._from_arrays(*without_stand_ins(problem, written), problem.indexed.ids)


def most_steps(graph: GraphArrays) -> Ints:
    """By run: itself, and the frees and page-outs that can follow it."""
    return 1 + 2 * (graph.result_stop - graph.result_start) + np.diff(graph.input_start)


def runs_of(problem: Problem, schedule: Schedule) -> Ints:
    actions, nodes = schedule._arrays(problem.indexed.ids)
    runs = np.where(actions == COMPUTE, problem.arrays.producer[nodes], problem.operation_count + nodes)
    stand_ins = np.arange(problem.indexed.stored_count, dtype=np.int64)
    return np.append(stand_ins, runs[(actions == COMPUTE) | (actions == PAGE_IN)])


def tidy(problem: Problem, schedule: Schedule) -> Schedule:
    """The same runs, less the useless ones, with each tensor freed as early as it can be."""
    return schedule_from_runs(problem, runs_of(problem, schedule))


def is_page_in(problem: Problem, runs: Ints) -> Bools:
    return runs >= problem.operation_count


def first_runs(problem: Problem, runs: Ints) -> Bools:
    """Which runs compute their operation for the first time."""
    first = np.zeros(len(runs), np.bool_)
    first[np.unique(runs, return_index=True)[1]] = True
    return first & ~is_page_in(problem, runs)


def first_run_positions(problem: Problem, runs: Ints) -> Ints:
    """By operation, for a sequence that runs them all."""
    return np.unique(runs, return_index=True)[1][: problem.operation_count]


@kernel
def _write_steps(
    graph: GraphArrays, runs: Ints, first: Bools, kept_until: Ints, live: Bools, paged: Bools, steps: Steps
) -> int:
    return write_steps(graph, runs, len(runs), first, kept_until, live, paged, steps)


@inner
def write_steps(
    graph: GraphArrays,
    runs: Ints,
    count: int,
    first: Bools,
    kept_until: Ints,
    live: Bools,
    paged: Bools,
    steps: Steps,
) -> int:
    """Fill the steps from the back, where it is known what is still read. Returns where they start."""
    actions, nodes, at = steps.actions, steps.nodes, len(steps.actions)
    for position in range(count - 1, -1, -1):
        run = runs[position]
        start, stop = graph.result_start[run], graph.result_stop[run]
        if not first[position] and not _is_read(live, kept_until, position, start, stop):
            continue
        for tensor in range(start, stop):
            if not live[tensor]:
                at = _prepend(actions, nodes, at, FREE, tensor)
            if first[position] and paged[tensor]:
                at = _prepend(actions, nodes, at, PAGE_OUT, tensor)
            live[tensor] = position < kept_until[tensor] and not first[position]  # the first copy stays
        for edge in range(graph.input_start[run], graph.input_start[run + 1]):
            if not live[graph.inputs[edge]]:
                at = _prepend(actions, nodes, at, FREE, graph.inputs[edge])
                live[graph.inputs[edge]] = True
        pages_in = run >= len(graph.recomputable)
        paged[start] |= pages_in
        at = _prepend(actions, nodes, at, PAGE_IN if pages_in else COMPUTE, start)
    return at


@inner
def _is_read(live: Bools, kept_until: Ints, position: int, start: int, stop: int) -> bool:
    """Whether a later read needs any of these tensors to be made again here."""
    found = False
    for tensor in range(start, stop):
        found |= live[tensor] and position >= kept_until[tensor]
    return found


@inner
def _prepend(actions: NDArray[np.int8], nodes: Ints, at: int, action: int, tensor: int) -> int:
    actions[at - 1], nodes[at - 1] = action, tensor
    return at - 1
