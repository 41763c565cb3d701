"""The adaptive model for schedules in any order: its points lie on a spine, and the rest may move."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyomo.core as pyo

from remat_opt.core.limits import Phase
from remat_opt.formulations.context import Relation, Term
from remat_opt.formulations.merged.focus import Focus, Scope, scope_at
from remat_opt.formulations.merged.model import MergedModel
from remat_opt.formulations.merged.spine import Spine


class UnorderedModel(MergedModel):
    """W[p, v]  operation v is still waiting for its first run at point p, if the graph leaves that open"""

    reorders = True

    def __init__(self, block: pyo.Block, focus: Focus, spine: Spine) -> None:
        self.spine = spine
        super().__init__(block, focus)
        movable = (
            (p, v)
            for p in self.points
            for v in np.flatnonzero((spine.follows < p) & (p < spine.precedes)).tolist()
        )
        self.W = self.variables("W", movable)

    def _scope_at(self, point: int) -> Scope:
        spine, producer = self.spine, self.problem.arrays.producer
        may_be_made = (spine.follows[producer] < point) | (producer == point)
        return scope_at(self.context, point, self.focus, may_be_made & (spine.maybe_read > point))

    def waiting(self, p: int | None, v: int) -> Term:
        """1 if v's first run comes after point p. None stands for after the end."""
        return 0 if p is None else 1 if v != p and self.spine.follows[v] >= p else self.W[p, v]

    @property
    def possible_points(self) -> Sequence[int]:
        return self.spine.operations

    def first_runs(self) -> list[int]:
        """The solution's order: stage by stage, and within one as given."""
        stage = np.searchsorted(self.points, self.spine.follows, side="right")
        np.add.at(stage, [v for _, v in self.W.chosen()], 1)
        place = 2 * stage - np.isin(np.arange(len(stage)), self.points)
        return np.argsort(place[:-1], kind="stable").tolist()

    def keeping(self, tensors: Sequence[int]) -> Iterator[Relation]:
        for p in self.points:
            for i in tensors:
                if p < self.spine.surely_read[i] and self.is_open(p, i):
                    yield self.S[p, i] + self.W[p, self.maker[i]] >= 1

    def _span_of(self, phase: Phase) -> tuple[int, int]:
        return int(self.spine.precedes[phase.first]), int(self.spine.follows[phase.last])


def write_order(m: UnorderedModel) -> None:
    keep_dependencies(m)
    supply_first_runs(m)


def keep_dependencies(m: UnorderedModel) -> None:
    """W[p, u] <= W[p, v] if u must precede v, and W[q, v] <= W[p, v]."""
    W = m.W

    @m.constraint((p, u, v) for p, v in W for u in m.spine.parents[v] if (p, u) in W)
    def waits_for_parent(p: int, u: int, v: int) -> Relation:
        return W[p, u] <= W[p, v]

    @m.constraint((p, v) for p, v in W if (m.following.get(p), v) in W)
    def stays_done(p: int, v: int) -> Relation:
        return W[m.following[p], v] <= W[p, v]


def supply_first_runs(m: UnorderedModel) -> None:
    """If v first runs between p and a later point r, each input i is at hand at p or made in between.

    W[p, v] - W[r, v] <= S[p, i] + W[p, maker(i)] + sum from p to r of R[., maker(i)] + Min[., i]

    It is written for the next point, and for the first that v must precede.
    """
    R, S, W, Min, maker, points = m.R, m.S, m.W, m.Min, m.maker, m.points
    firsts = np.searchsorted(points, m.spine.follows, side="right") - 1
    lasts = np.searchsorted(points, m.spine.precedes)
    # The first runs that are tied to one stage share their rows.
    reads: dict[tuple[int, int, int, int], int] = {}
    for v, (first, last) in enumerate(zip(firsts.tolist(), lasts.tolist(), strict=True)):
        for start in range(max(first, 0), last):
            for stop in {start + 1, last}:
                is_sure = (start, stop) == (first, last)
                for i in m.inputs[v]:
                    if m.is_open(points[start], i):
                        reads[start, stop, i, -1 if is_sure else v] = v

    @m.constraint(reads)
    def first_run_supplied(start: int, stop: int, i: int, reader: int) -> Relation:
        v, p = reads[start, stop, i, reader], points[start]
        runs_between = m.waiting(p, v) - m.waiting(points[stop] if stop < len(points) else None, v)
        remade = sum(R[between, maker[i]] + Min[between, i] for between in points[start:stop])
        return S[p, i] + W[p, maker[i]] + remade >= runs_between
