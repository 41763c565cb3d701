"""What stored tensors add to a sequence of runs. Every method's schedules get their rules from here.

The runs decide which of them are resident between steps: those that are read before any page-in. The last
version of each of those stays to the end, and the last version of each that is paged in is written back.
"""

import numpy as np

from remat_opt._support.jit import inner, kernel
from remat_opt.core.graph import Bools, GraphArrays, Ints
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN
from remat_opt.encodings.slack import Steps


def staying(problem: Problem, runs: Ints) -> Bools:
    """By stored tensor: whether these runs have it resident between steps."""
    live, paged = (np.zeros(len(problem.graph), np.bool_) for _ in range(2))
    closed(problem, runs, live, paged)
    return live[problem.arrays.last_version]


def needed_at_end(problem: Problem, runs: Ints) -> list[int]:
    """The outputs, and the last versions that stay for the next step."""
    lasting = problem.arrays.last_version[staying(problem, runs)]
    return [*problem.inputs[problem.operation_count], *lasting.tolist()]


def starting_away(problem: Problem, runs: Ints, away: Bools) -> Ints:
    """The same runs, but that these stored tensors, which they have resident, come in when first read."""
    graph, count = problem.arrays, problem.operation_count
    first_reader = np.full(len(graph.size), count)
    np.minimum.at(first_reader, graph.inputs, problem.indexed.readers)
    tensors, first_run_at = np.flatnonzero(away), np.unique(runs, return_index=True)[1]
    return np.insert(runs, first_run_at[first_reader[tensors]], count + tensors)


def closed(problem: Problem, runs: Ints, live: Bools, paged: Bools) -> Ints:
    """`close_step`, from Python."""
    if not problem.indexed.stored_count:
        return runs
    runs = runs.astype(np.int64)
    return runs[: _close_step(problem.arrays, runs, live, paged)]


@kernel
def _close_step(graph: GraphArrays, runs: Ints, live: Bools, paged: Bools) -> int:
    return close_step(graph, runs, len(runs), live, paged)


@inner
def close_step(graph: GraphArrays, runs: Ints, count: int, live: Bools, paged: Bools) -> int:
    """Mark the last versions that end resident as `live`, and those to write as `paged`.

    A rerun or a page-in that needs a version after its update is dropped, so that the copy before it stays
    in RAM instead. Returns how many runs are left.
    """
    operations, stored, left = len(graph.recomputable), len(graph.last_version), 0
    is_gone = paged  # all false so far, and again afterwards
    for position in range(count):
        run = runs[position]
        is_possible = not is_gone[graph.result_start[run]]
        for edge in range(graph.input_start[run], graph.input_start[run + 1]):
            is_possible &= not is_gone[graph.inputs[edge]]
        if is_possible:
            runs[left], left = run, left + 1
            for edge in range(graph.input_start[run], graph.input_start[run + 1]):
                following = graph.next_version[graph.inputs[edge]]
                is_gone[graph.inputs[edge]] = following >= 0 and graph.producer[following] == run
    for tensor in range(len(is_gone)):
        is_gone[tensor] = False
    for position in range(left - 1, -1, -1):
        run = runs[position]
        if operations <= run < operations + stored:
            last = graph.last_version[run - operations]
            live[last], paged[last] = False, True
        for edge in range(graph.input_start[run], graph.input_start[run + 1]):
            if graph.inputs[edge] < stored:
                live[graph.last_version[graph.inputs[edge]]] = True
    return left


def without_stand_ins(problem: Problem, steps: Steps) -> Steps:
    """Drop the steps that treat a stored tensor as a result, and the free of a version at its update."""
    graph, (actions, nodes) = problem.arrays, steps
    stored, position = problem.indexed.stored_count, np.arange(len(actions))
    if not stored:
        return steps
    computed_at = np.zeros(problem.operation_count, np.int64)
    computed_at[graph.producer[nodes[actions == COMPUTE]]] = position[actions == COMPUTE]
    following = graph.next_version[nodes]
    is_updated = (following >= 0) & (position > computed_at[graph.producer[following]])
    has_begun = position >= ((actions == COMPUTE) & (nodes >= stored)).argmax()
    is_real = (nodes >= stored) | (actions == PAGE_IN) | ((actions == FREE) & has_begun)
    is_real &= ~is_updated
    return Steps(actions[is_real], nodes[is_real])
