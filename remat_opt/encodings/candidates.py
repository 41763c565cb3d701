"""A plan's runs, with further reruns among them that a better plan might use."""

from collections.abc import Iterator

import numpy as np

from remat_opt.core.graph import Bools, Ints
from remat_opt.core.problem import Problem
from remat_opt.encodings.runs import first_runs

Reruns = dict[int, set[int]]  # by the operation whose first run they come before; the end counts as one

_JUST_USED = 2  # first runs ago; dropping a tensor for so short a time frees next to nothing


def reruns_in(problem: Problem, runs: Ints) -> Reruns:
    return {operation: set(burst) for burst, operation in _bursts(problem, runs)}


def reruns_of_idle_inputs(problem: Problem, runs: Ints, window: range, depth: int) -> Reruns:
    """Those that make each first run's idle inputs again, through `depth` generations inside `window`."""
    maker, inputs, may_rerun = problem.producer, problem.inputs, problem.limits.may_rerun.tolist()
    last_used = [0] * len(maker)
    reruns: Reruns = {}
    for stage, (_, operation) in enumerate(_bursts(problem, runs)):
        found = reruns[operation] = set()
        tensors = [i for i in inputs[operation] if stage - last_used[i] > _JUST_USED]
        for _ in range(depth):
            makers = {v for i in tensors if (v := maker[i]) in window and may_rerun[v]} - found
            found |= makers
            tensors = [i for v in makers for i in inputs[v]]
        for i in (*inputs[operation], *problem.results[operation]):
            last_used[i] = stage
    return reruns


def with_candidates(problem: Problem, runs: Ints, candidates: Reruns) -> tuple[Ints, Bools]:
    """The longer sequence, and which of its runs are the plan's. The first runs stay as they are."""
    sequence: list[tuple[int, bool]] = []
    has_run: set[int] = set()
    for burst, operation in _bursts(problem, runs):
        new = sorted(candidates[operation].difference(burst) & has_run, reverse=True)
        # The plan's burst keeps its order, and a new rerun goes before the first later operation in it.
        for v in (*burst, operation):
            while new and (new[-1] < v or v == operation):
                sequence.append((new.pop(), False))
            sequence.append((v, True))
        has_run.add(operation)
    longer, is_own = np.array(sequence[:-1], np.int64).T
    return longer, is_own.astype(np.bool_)


def _bursts(problem: Problem, runs: Ints) -> Iterator[tuple[list[int], int]]:
    """Each first run, and then the end, with the reruns before it."""
    ended, start = [*runs.tolist(), problem.operation_count], 0
    for stop in (*np.flatnonzero(first_runs(problem, runs)).tolist(), len(runs)):
        yield ended[start:stop], ended[stop]
        start = stop + 1
