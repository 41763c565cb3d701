"""A path through the graph. Whatever the order, its operations first run one after another."""

from itertools import pairwise

import numpy as np

from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem


class Spine:
    """The path that touches most bytes, and how each operation is ordered against it. It ends at the end.

    `follows[v]` is the last operation on it that is v or must precede v, or -1, and `precedes[v]` the first
    that is v or must follow v. Against those strictly between the two, v is free to move.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, count = problem, problem.operation_count
        self.parents = _parents(problem)
        self.operations = _heaviest_path(self.parents, problem.indexed.footprints.tolist())
        follows, precedes = [-1] * (count + 1), [count] * (count + 1)
        for v in self.operations:
            follows[v] = precedes[v] = v
        for v, parents in enumerate(self.parents):
            follows[v] = max([follows[v], *(follows[u] for u in parents)])
        for v in reversed(range(count + 1)):
            for u in self.parents[v]:
                precedes[u] = min(precedes[u], precedes[v])
        self.follows: Ints = np.array(follows, np.int64)
        self.precedes: Ints = np.array(precedes, np.int64)
        # By tensor: it is surely read at or after `surely_read`, and never after `maybe_read`.
        self.surely_read, self.maybe_read = (
            self._over_readers(self.follows),
            self._over_readers(self.precedes),
        )

    def fullest(self) -> int:
        """Where most bytes have surely been made, and are surely still to be read."""
        graph, count = self.problem.arrays, self.problem.operation_count
        made = self.precedes[graph.producer]
        size = np.where(made <= self.surely_read, graph.size, 0)
        change = np.zeros(count + 2, np.int64)
        np.add.at(change, made, size)
        np.subtract.at(change, self.surely_read + 1, size)
        return self.operations[int(np.cumsum(change)[self.operations].argmax())]

    def _over_readers(self, by_operation: Ints) -> Ints:
        graph = self.problem.arrays
        latest = np.where(graph.output, self.problem.operation_count, -1)
        np.maximum.at(latest, graph.inputs, by_operation[self.problem.indexed.readers])
        return latest


def _parents(problem: Problem) -> list[list[int]]:
    """The operations that must have run before each. Run-once operations keep their order."""
    producer = problem.producer
    parents = [sorted({producer[i] for i in reads}) for reads in problem.inputs[:-1]]
    for earlier, later in pairwise(np.flatnonzero(~problem.arrays.recomputable).tolist()):
        if earlier not in parents[later]:
            parents[later].append(earlier)
    return [*parents, list(range(problem.operation_count))]


def _heaviest_path(parents: list[list[int]], weights: list[int]) -> list[int]:
    total, previous = list[int](), list[int]()
    for v, weight in enumerate(weights):
        previous.append(max(parents[v], key=total.__getitem__, default=-1))
        total.append(1 + weight + (total[previous[v]] if parents[v] else 0))
    path = [len(parents) - 1]
    while previous[path[-1]] >= 0:
        path.append(previous[path[-1]])
    return path[::-1]
