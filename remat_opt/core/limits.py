"""The built-in constraints in the numbers of one graph: caps on counts, kept tensors and phases."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from remat_opt.core.graph import Bools, Floats, IndexedGraph, Ints

_SLACK = 1e-9  # relative; so that three weights of 0.1 keep a limit of 0.3


class Cap(NamedTuple):
    """The weighted reruns, by operation, and page-outs, by tensor, add up to at most a limit."""

    reruns: Mapping[int, float]
    page_outs: Mapping[int, float]
    at_most: float


class Phase(NamedTuple):
    """Tensors and workspace take at most `capacity` between two first runs, both included."""

    capacity: int
    first: int
    last: int


class CapMatrix(NamedTuple):
    """The caps' weights by run: run r has the entries from start[r] to start[r + 1]. A page-in stands for
    its page-out.
    """

    start: Ints
    cap: Ints
    weight: Floats
    at_most: Floats  # by cap


@dataclass(frozen=True)
class Limits:
    graph: IndexedGraph
    caps: tuple[Cap, ...] = ()
    kept: frozenset[int] = frozenset()  # resident until the last first run that reads them
    phases: tuple[Phase, ...] = ()

    @classmethod
    def joined(cls, graph: IndexedGraph, parts: Iterable["Limits"]) -> "Limits":
        parts = list(parts)
        return cls(
            graph,
            tuple(cap for part in parts for cap in part.caps),
            frozenset[int]().union(*(part.kept for part in parts)),
            tuple(phase for part in parts for phase in part.phases),
        )

    @cached_property
    def matrix(self) -> CapMatrix:
        entries = sorted(
            (run, number, weight)
            for number, cap in enumerate(self.caps)
            for run, weight in [
                *cap.reruns.items(),
                *((self.graph.page_in(i), w) for i, w in cap.page_outs.items()),
            ]
        )
        runs, caps, weights = ([entry[column] for entry in entries] for column in range(3))
        return CapMatrix(
            start=np.searchsorted(runs, np.arange(len(self.graph.arrays.result_start) + 1)).astype(np.int64),
            cap=np.array(caps, np.int64),
            weight=np.array(weights, np.float64),
            at_most=np.array([cap.at_most * (1 + _SLACK) for cap in self.caps], np.float64),
        )

    def use_of_caps(self, reruns: Ints, page_outs: Ints) -> Floats:
        """What these counts, by operation and by tensor, add up to in each cap."""
        matrix = self.matrix
        counts = np.repeat(np.concatenate([reruns, page_outs]), np.diff(matrix.start))
        return np.bincount(matrix.cap, counts * matrix.weight, len(self.caps)).astype(np.float64)

    @cached_property
    def pressure(self) -> Floats:
        """By run: the share of its caps that one takes, which is infinite if a cap forbids it."""
        matrix = self.matrix
        limit = matrix.at_most[matrix.cap]
        share = np.minimum(matrix.weight, limit) / np.maximum(limit, 1e-300)
        share[matrix.weight > limit] = np.inf
        runs = np.repeat(np.arange(len(matrix.start) - 1), np.diff(matrix.start))
        return np.bincount(runs, share, len(matrix.start) - 1).astype(np.float64)

    @cached_property
    def may_rerun(self) -> Bools:
        return self.graph.arrays.recomputable & np.isfinite(self.pressure[: self.graph.operation_count])

    @cached_property
    def may_page(self) -> Bools:
        return np.isfinite(self.pressure[self.graph.operation_count :])

    @cached_property
    def is_kept(self) -> Bools:
        return np.isin(np.arange(len(self.graph.ids)), list(self.kept))

    def kept_until(self, first_run_at: Ints, end: int) -> Ints:
        """By tensor, until when it is kept, or -1, given when each operation first runs and the end comes."""
        graph = self.graph.arrays
        until = np.where(graph.output, end, -1)
        np.maximum.at(until, graph.inputs, first_run_at[self.graph.readers])
        return np.where(self.is_kept, until, -1)

    def capacities(self, capacity: int, first_run_at: Ints, length: int) -> tuple[Ints, Ints]:
        """The room for each of `length` moments, and for what comes just before each."""
        during, before = np.full(length, capacity, np.int64), np.full(length, capacity, np.int64)
        for phase in self.phases:
            start, stop = sorted(first_run_at[[phase.first, phase.last]].tolist())
            for room in (during[start : stop + 1], before[start + 1 : stop + 1]):
                np.minimum(room, min(phase.capacity, capacity), out=room)
        return during, before
