"""The built-in constraints in the numbers of one graph: caps on counts, kept tensors and phases."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from remat_opt._support.clock import check_overtime
from remat_opt.core.graph import Bools, Floats, IndexedGraph, Ints
from remat_opt.core.graph.node import MAX_BYTES

_SLACK = 1e-9  # relative; so that three weights of 0.1 keep a limit of 0.3


class Cap(NamedTuple):
    """The weighted reruns, by operation, and page-outs, by tensor, add up to at most a limit."""

    reruns: Mapping[int, float]
    page_outs: Mapping[int, float]
    at_most: float

    @property
    def allowed(self) -> float:
        return self.at_most * (1 + _SLACK)

    @property
    def forbids_a_step(self) -> bool:
        return max(chain(self.reruns.values(), self.page_outs.values()), default=0) > self.allowed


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
        """Of caps that share their weights, and of phases with the same ends, the tightest is kept."""
        caps: dict[tuple[int, int], Cap] = {}
        phases: dict[tuple[int, int], Phase] = {}
        kept: set[frozenset[int]] = set()
        for part in parts:
            check_overtime()
            for cap in part.caps:
                weights = id(cap.reruns), id(cap.page_outs)
                if weights not in caps or cap.at_most < caps[weights].at_most:
                    caps[weights] = cap
            for phase in part.phases:
                phases[phase[1:]] = min(phase, phases.get(phase[1:], phase))
            kept.add(part.kept)
        return cls(graph, tuple(caps.values()), frozenset[int]().union(*kept), tuple(phases.values()))

    def has(self, limit: Cap | Phase | int) -> bool:
        """Whether it has a cap or a phase, or keeps a tensor."""
        if isinstance(limit, int):
            return limit in self.kept
        return any(limit is own for own in (self.caps if isinstance(limit, Cap) else self.phases))

    @cached_property
    def matrix(self) -> CapMatrix:
        runs: array[int] = array("q")
        weights: array[float] = array("d")
        for cap in self.caps:
            check_overtime()
            runs.extend(chain(cap.reruns, map(self.graph.page_in, cap.page_outs)))
            weights.extend(chain(cap.reruns.values(), cap.page_outs.values()))
        lengths = np.array([len(cap.reruns) + len(cap.page_outs) for cap in self.caps], np.int64)
        by_run = np.argsort(runs, kind="stable")
        every_run = np.arange(len(self.graph.arrays.result_start) + 1)
        return CapMatrix(
            start=np.searchsorted(np.asarray(runs)[by_run], every_run).astype(np.int64),
            cap=np.repeat(np.arange(len(self.caps), dtype=np.int64), lengths)[by_run],
            weight=np.asarray(weights)[by_run],
            at_most=np.array([cap.allowed for cap in self.caps], np.float64),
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
        until[graph.last_version] = end
        np.maximum.at(until, graph.inputs, first_run_at[self.graph.readers])
        return np.where(self.is_kept, until, -1)

    def capacities(self, capacity: int, first_run_at: Ints, length: int) -> tuple[Ints, Ints]:
        """The room for each of `length` moments, and for what comes just before each."""
        rooms, (starts, lasts) = self._phase_table[:, 0], self._spans(first_run_at)
        return (
            _least_covering(rooms, starts, lasts + 1, length, capacity),
            _least_covering(rooms, starts + 1, lasts + 1, length, capacity),
        )

    def tightest_phase_at(self, moment: int, first_run_at: Ints) -> Phase:
        starts, lasts = self._spans(first_run_at)
        return min(self.phases[i] for i in np.flatnonzero((starts <= moment) & (moment <= lasts)))

    def _spans(self, first_run_at: Ints) -> Ints:
        """Two rows: the first and the last moment of each phase."""
        return np.sort(first_run_at[self._phase_table[:, 1:]]).T

    @cached_property
    def _phase_table(self) -> Ints:
        rows = [(min(capacity, MAX_BYTES), first, last) for capacity, first, last in self.phases]
        return np.array(rows, np.int64).reshape(-1, 3)


def _least_covering(values: Ints, starts: Ints, stops: Ints, length: int, most: int) -> Ints:
    """At each position, the least value whose range covers it, or `most`. A long range costs no more.

    A range is two overlapping blocks of a power of two. Each block hands its value down to its halves.
    """
    least, lengths = np.full(length, most, np.int64), stops - starts
    for level in reversed(range(int(lengths.max(initial=0)).bit_length())):
        width, chosen = 1 << level, lengths >> level == 1
        for block_starts in (starts[chosen], stops[chosen] - width):
            np.minimum.at(least, block_starts, values[chosen])
        if half := width // 2:
            least[half:] = np.minimum(least[half:], least[:-half])
    return least
