"""The variables of the adaptive models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pyomo.core as pyo

from remat_opt.core.limits import Phase
from remat_opt.formulations.context import Pair, Relation, ScheduleModel, Term, Variables
from remat_opt.formulations.merged.focus import Focus, Scope, scope_at, start_point
from remat_opt.formulations.merged.repeats import Repeats, find_repeats


class MergedModel(ScheduleModel):
    """Stage p starts at point p, the first run of operation p, and lasts until the next point.

    S[p, i]     tensor i is resident at point p
    R[p, v]     operation v is rerun in stage p, at least once
    Min[p, i]   tensor i is paged in during stage p, at least once
    Mout[p, i]  tensor i is paged out, right after its first run, which p names
    H[p, i]     tensor i is held in RAM all through stage p
    held[p]     the bytes of those tensors
    V[p, q, v]  operation v is rerun between points p and q, at least once

    Where stored tensors may be paged, the first point is the `start`, before any operation runs.
    """

    counts_first_runs = False
    reorders = False

    def __init__(self, block: pyo.Block, focus: Focus, *, relaxed: bool = False) -> None:
        super().__init__(block)
        self.focus, self.points = focus, focus.points
        self.is_linear_for_now = focus.lp_bounds is not None
        self.start = start_point(self.problem)
        self.following = dict(pairwise(focus.points))
        scopes = {p: self._scope_at(p) for p in focus.points}
        self.repeats = repeats = find_repeats(self.problem, scopes) if focus.folds else Repeats()
        self.scopes = scopes = {p: repeats.thinned(scope, self.maker) for p, scope in scopes.items()}

        self.W = Variables()  # in the given order, nothing in scope still waits for its first run
        binary = pyo.UnitInterval if relaxed or self.is_linear_for_now else pyo.Binary
        self.S = self.variables(
            "S", ((p, i) for p, scope in scopes.items() for i in scope.tensors), within=binary
        )
        self.R = self.variables(
            "R", ((p, v) for p, scope in scopes.items() for v in scope.reruns), within=binary
        )
        if self.context.pages:
            self.Min = self.variables("Min", self.S, within=binary)
            written = {self.problem.indexed.written_for(i) for _, i in self.S}
            page_outs = sorted((self.maker[i], i) for i in written if i is not None)
            self.Mout = self.variables("Mout", page_outs, within=binary)

        spanned = (
            (p, q, v) for (p, q), its in sorted(focus.spans.items()) for v in sorted(its) if (p, v) in self.R
        )
        self.V = self.variables("V", spanned, within=pyo.UnitInterval) if focus.spans else Variables()
        self.idle_spans: set[Pair] = set()  # those that did not bear on the last LP's bound

        # The reruns at which RAM is checked, and for their stages the tensors that may be held through.
        previous = {q: p for p, q in self.following.items()}
        self.bursts = [
            (previous[q], v)
            for q, v in sorted(focus.bursts)
            if (previous.get(q), v) in self.R
            and not any(self.maker[i] in repeats.block_of for i in (*self.inputs[v], *self.results[v]))
        ]
        self.through = {
            p: [i for i in scopes[self.following[p]].tensors if (p, i) in self.S]
            for p in sorted({p for p, _ in self.bursts})
        }
        held_through = ((p, i) for p, tensors in self.through.items() for i in tensors)
        self.H = self.variables("H", held_through, within=pyo.UnitInterval)
        self.held = self.variables("held", self.through, bounds=(0, 2 * self.budget))
        if self.is_timed:
            self.Back = self.variables("Back", self.H, within=pyo.UnitInterval)
        if repeats.operations:
            self._count_copies()

    @property
    def is_timed(self) -> bool:
        """Whether it times transfers on channels. For energy, that can wait until a plan is late."""
        return self.context.pages and (self.problem.pays_for_stalls or self.focus.was_late)

    def _count_copies(self) -> None:
        """A variable of a repeated block counts the copies in which it is 1."""
        for family in (self.S, self.R, self.Min, self.Mout, self.H):
            copies = self.repeats.operations if family is self.R else self.repeats.tensors
            for (_, item), variable in family.items():
                if item in copies:
                    variable.domain = pyo.NonNegativeReals if family is self.H else pyo.NonNegativeIntegers
                    variable.setub(len(copies[item]))

    def begin_linear_rounds(self) -> None:
        self.is_linear_for_now, self.focus = True, replace(self.focus, lp_bounds=())
        self._set_domain(pyo.UnitInterval)

    def end_linear_rounds(self) -> None:
        if self.is_linear_for_now:
            self.is_linear_for_now, self.focus = False, replace(self.focus, lp_bounds=None)
            self._set_domain(pyo.Binary)
            self.block.cost.set_value(self.cost)  # with no term to break ties

    def _set_domain(self, domain: Any) -> None:
        for family in (self.S, self.R, self.Min, self.Mout):
            for variable in family.values():
                variable.domain = domain

    def copies(self, i: int) -> int:
        """How many tensors i stands for."""
        return len(self.repeats.tensors.get(i, (i,)))

    def may_come_back(self, i: int) -> Term:
        """1 if what must be written for a page-in of tensor i is written."""
        written = self.problem.indexed.written_for(i)
        return 1 if written is None else self.Mout[self.maker[written], written]

    def inputs_in_model(self, v: int) -> Sequence[int]:
        """A repeated block's inputs from outside differ from copy to copy, and are taken as at hand."""
        block_of = self.repeats.block_of
        if v not in block_of:
            return self.inputs[v]
        return [i for i in self.inputs[v] if block_of.get(self.maker[i]) == block_of[v]]

    def _scope_at(self, point: int) -> Scope:
        graph = self.problem.arrays
        is_live = (graph.producer <= point) & (graph.last_read > point)
        if point == self.problem.operation_count:
            is_live[graph.last_version] = True
        return scope_at(self.context, point, self.focus, is_live)

    @property
    def possible_points(self) -> Sequence[int]:
        return range(self.start or 0, self.problem.operation_count + 1)

    def first_runs(self) -> list[int]:
        """The operations in the solution's order."""
        return list(range(self.problem.operation_count))

    def is_open(self, p: int, i: int) -> bool:
        """Whether the model decides if tensor i is resident at p. If not, it takes i as always at hand."""
        return (p, i) in self.S and i not in self.scopes[p].pinned

    def ram_at(self, p: int) -> Term:
        """sum of size[i] S[p, i] + workspace[p]"""
        workspace = 0 if p == self.start else self.workspace[p]
        return pyo.quicksum(self.size[i] * self.S[p, i] for i in self.scopes[p].tensors) + workspace

    def ram_in_burst(self, p: int, v: int) -> Term:
        """held[p] - v's own tensors among them + footprint[v] R[p, v]"""
        own, size = (*self.inputs[v], *self.results[v]), self.size
        footprint = sum(size[i] for i in own) + self.workspace[v]
        return self.held[p] - sum(size[i] * self.H[p, i] for i in own) + footprint * self.R[p, v]

    def keeping(self, tensors: Sequence[int]) -> Iterator[Relation]:
        last_read = self.problem.arrays.last_read
        for p in self.points:
            yield from (self.S[p, i] >= 1 for i in tensors if p < last_read[i] and self.is_open(p, i))

    def fitting_in(self, phase: Phase) -> Iterator[Relation]:
        room, (first, last) = self.scale.room(phase.capacity), self._span_of(phase)
        yield from (self.ram_at(p) <= room for p in self.points if first <= p <= last)
        for p, v in self.bursts:
            if first <= p and self.following[p] <= last:
                yield self.ram_in_burst(p, v) <= room

    def room_at(self, p: int) -> int:
        """The bytes left beside operation p's own."""
        spans = ((phase.capacity, *self._span_of(phase)) for phase in self.problem.limits.phases)
        capacity = min([self.problem.capacity, *(room for room, first, last in spans if first <= p <= last)])
        return capacity - int(self.problem.indexed.footprints[p])

    def _span_of(self, phase: Phase) -> tuple[int, int]:
        """The points from which, and up to which, a phase surely lasts."""
        return phase.first, phase.last

    def budget_limits(self) -> Iterator[Any]:
        yield from self.block.fits.values()
        yield from self.block.rerun_fits.values()
