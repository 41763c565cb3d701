"""An exact model of which runs to drop from a sequence, for the cheapest plan in it that fits.

X[k]: run k is made. Y[j]: a tensor is resident all through span j, from one run that makes or reads it up to
the next. There are no stages, so reruns nest as deeply as the sequence lets them.
"""

from typing import Any

import numpy as np
import pyomo.core as pyo
from pyomo.core.expr import LinearExpression, MonomialTermExpression

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Bools, Ints
from remat_opt.core.problem import Problem
from remat_opt.formulations.context import Term
from remat_opt.formulations.scale import Scale


class Subsequence:
    """`optional` says which runs may go. The variables start at the plan that makes the `chosen` ones."""

    def __init__(self, problem: Problem, scale: Scale, runs: Ints, optional: Bools, chosen: Bools) -> None:
        self._problem, self._scale, self._runs = problem, scale, runs
        self.block = block = pyo.ConcreteModel(name="subsequence")
        positions = np.flatnonzero(optional).tolist()
        block.X = pyo.Var(positions, within=pyo.Binary, initialize=lambda _, k: int(chosen[k]))
        block.Y = pyo.VarList(within=pyo.Binary)
        block.rows = pyo.ConstraintList()
        block.cost = pyo.Objective(expr=_sum((scale.compute_costs[runs[k]], block.X[k]) for k in positions))
        self._made: list[Term] = [block.X[k] if optional[k] else 1 for k in range(len(runs))] + [1]
        self._fits(self._spans())

    def decode(self) -> Ints:
        return self._runs[[pyo.value(x) > 0.5 for x in self._made[:-1]]]

    def _spans(self) -> list[tuple[int, int, float, Term]]:
        """Each span's first and last position, its size, and its Y, which is 1 where there is no choice."""
        problem = self._problem
        events: list[list[tuple[int, bool]]] = [[] for _ in problem.producer]
        for k, v in enumerate([*self._runs.tolist(), problem.operation_count]):
            for i in problem.inputs[v]:
                events[i].append((k, True))
            for i in problem.results[v]:
                events[i].append((k, False))
        spans = []
        for own, size in zip(events, self._scale.sizes, strict=True):
            check_time()
            later: Term = 0  # from the back, where it is known what is still read
            for (previous, _), (k, is_read) in zip(own[-2::-1], own[:0:-1], strict=True):
                later = self._before(k, is_read, later)
                if not _is(later, 0):
                    spans.append((previous + 1, k, size, later))
        return spans

    def _before(self, k: int, is_read: bool, later: Term) -> Term:
        """A tensor's Y up to run k, from its Y after it."""
        made = self._made[k]
        if is_read:
            if _is(made, 1) or _is(later, 1):
                return 1
            return made if _is(later, 0) else self._at_least(made, later)
        return 0 if _is(made, 1) or _is(later, 0) else self._at_least(later - made)

    def _at_least(self, *terms: Term) -> Term:
        resident = self.block.Y.add()
        resident.set_value(max(0, *map(pyo.value, terms)))
        for term in terms:
            self.block.rows.add(resident >= term)
        return resident

    def _fits(self, spans: list[tuple[int, int, float, Term]]) -> None:
        """A row for each run at which RAM can overflow, unless the next one's implies it."""
        problem, scale, count = self._problem, self._scale, len(self._runs) + 1
        fixed, free = np.zeros(count + 1), np.zeros(count + 1)
        opening: list[list[int]] = [[] for _ in range(count)]
        for j, (first, last, size, resident) in enumerate(spans):
            change = fixed if _is(resident, 1) else free
            change[first] += size
            change[last + 1] -= size
            if change is free and size:
                opening[first].append(j)
        rooms, most = scale.capacity - fixed.cumsum(), free.cumsum()
        open_spans: list[int] = []
        rows: list[tuple[set[int], Term, float, float]] = []
        for k, v in enumerate([*self._runs.tolist(), problem.operation_count]):
            check_time()
            open_spans = [j for j in open_spans if spans[j][1] >= k] + opening[k]
            own = scale.workspaces[v] + sum(scale.sizes[i] for i in problem.results[v])
            if most[k] + own <= rooms[k]:
                continue
            held, made = set(open_spans), self._made[k]
            room, own = (rooms[k] - own, 0) if _is(made, 1) else (rooms[k], own)
            while rows and not rows[-1][2] and rows[-1][3] >= room and rows[-1][0] <= held:
                rows.pop()
            if not (rows and not own and rows[-1][3] <= room and rows[-1][0] >= held):
                rows.append((held, made, own, room))
        for held, made, own, room in rows:
            if terms := [spans[j][2:] for j in sorted(held)] + [(own, made)] * bool(own):
                self.block.rows.add(_sum(terms) <= room)


def _is(term: Term, number: int) -> bool:
    return type(term) is int and term == number


def _sum(terms: Any) -> Term:
    return LinearExpression([MonomialTermExpression(term) for term in terms])
