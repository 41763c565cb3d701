"""The rows that a user has added to a full model, and the constraints on a schedule that follow from them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyomo.core as pyo
from pyomo.repn import generate_standard_repn

from remat_opt._support.clock import check_time
from remat_opt.constraints.built_in import BuiltIn
from remat_opt.core.graph import Ints
from remat_opt.core.limits import Cap, Limits
from remat_opt.core.selection import Selector
from remat_opt.formulations.context import Pair
from remat_opt.formulations.staged.model import StagedModel
from remat_opt.solvers import holds

_TOLERANCE = 1e-6  # of a row's largest weight, by which a solver may break it
_FAMILIES = ("R", "S", "Min", "Mout")
_RAM_PARTS = {"account_for_ram", "fit_budget"}


@dataclass(frozen=True, eq=False)
class Implied(BuiltIn):
    """Every solution of the user's model keeps these."""

    limits: Limits

    def _limits(self, selector: Selector) -> Limits:
        return Limits(selector.indexed, self.limits.caps, self.limits.kept)


class OwnRows:
    """All but the built-in rows, which say only what the simulator checks."""

    def __init__(self, m: StagedModel) -> None:
        self.m, built_in = m, set(map(id, m.built_in_rows))
        active = list(m.block.component_data_objects(pyo.Constraint, active=True))
        self.rows = [row for row in active if id(row.expr) not in built_in]
        self._counts_ram = (
            len(active) - len(self.rows) == len(built_in)
            and {part.__name__ for part in m.parts} >= _RAM_PARTS
        )

    def hold(self) -> bool:
        """For the variables' values, which are those of a valid schedule."""
        m = self.m
        named = (x for family in m.decisions().values() for x in family.values()) if m.is_outline else ()
        rows = None if self._has_fixed else self.rows
        return holds(m.block, tolerance=1e-9, rows=rows, more_variables=named)

    @cached_property
    def _has_fixed(self) -> bool:
        """A variable that the user has fixed keeps its value, and then the built-in rows may not hold."""
        m = self.m
        if m.is_outline:
            return False
        ours = {*(id(m.R[t, t]) for t in m.stages), *(id(m.S[len(m.stages), i]) for i in m.layout.kept[-1])}
        return any(x.fixed and id(x) not in ours for x in m.block.component_data_objects(pyo.Var))

    def implied(self) -> Implied | None:
        """Caps on reruns and page-outs, and tensors that are kept. None if nothing of the kind follows."""
        ranges, rows = _Ranges(self.m), [side for row in self.rows for side in _sides(row)]
        # A row that cannot be broken would only slow the solver.
        rows = [row for row in rows if ranges.total(row, most=True) > row.limit]
        for row in rows:
            ranges.narrow(row)
        caps = tuple(filter(None, [*map(ranges.cap, rows), ranges.ban()]))
        kept = frozenset(ranges.kept() if self._counts_ram else ())
        return Implied(Limits(self.m.problem.indexed, caps, kept)) if caps or kept else None


class _AtMost(NamedTuple):
    """The sum of weight x variable is at most the limit."""

    terms: list[tuple[float, Any]]
    limit: float


def _sides(row: Any) -> Iterator[_AtMost]:
    check_time()
    lower, body, upper = row.to_bounded_expression(evaluate_bounds=True)
    linear = generate_standard_repn(body, quadratic=False)
    for sign, limit in ((1, upper), (-1, lower)) if linear.is_linear() else ():
        weights = [sign * weight for weight in linear.linear_coefs]
        if limit is not None and all(map(math.isfinite, (*weights, limit, linear.constant))):
            slack = _TOLERANCE * max(map(abs, weights), default=0)
            terms = list(zip(weights, linear.linear_vars, strict=True))
            yield _AtMost(terms, sign * (limit - linear.constant) + slack)


class _Ranges:
    """The values left to each decision. `may` and `must` be 1 are by family, and then by stage and item."""

    def __init__(self, m: StagedModel) -> None:
        self.m, decisions = m, m.decisions()
        self._places = {id(x): (name, at) for name, family in decisions.items() for at, x in family.items()}
        shape = len(m.layout.kept), len(m.size)
        self._may, self._must = ({name: np.zeros(shape, np.bool_) for name in _FAMILIES} for _ in range(2))
        for name, by_stage in (("R", m.layout.runs), ("S", m.layout.kept)):
            for t, items in enumerate(by_stage):
                self._may[name][t, items] = True
        for name in ("Min", "Mout"):
            self._may[name][:] = m.paging and m.is_outline
            for at in decisions.get(name, ()):
                self._may[name][at] = True
        self._steps_before = self._most_steps()
        for name, family in decisions.items():
            check_time()
            for at, x in family.items():
                if (bounds := _bounds(x)) != (0, 1):
                    self._must[name][at], self._may[name][at] = bounds[0] > _TOLERANCE, bounds[1] > 0.5

    def _of(self, x: Any) -> tuple[float, float]:
        if (place := self._places.get(id(x))) is None:
            return _bounds(x)
        return self._must[place[0]].item(place[1]), self._may[place[0]].item(place[1])

    def total(self, row: _AtMost, *, most: bool) -> float:
        return sum(weight * self._of(x)[(weight > 0) == most] for weight, x in row.terms if weight)

    def _open_terms(self, row: _AtMost) -> Iterator[tuple[float, str, Pair]]:
        return (
            (w, *self._places[id(x)]) for w, x in row.terms if id(x) in self._places and self._of(x) == (0, 1)
        )

    def narrow(self, row: _AtMost) -> None:
        """A decision whose other value alone would break the row is as good as fixed."""
        spare = row.limit - self.total(row, most=False)
        for weight, name, at in self._open_terms(row):
            if 0 <= spare < abs(weight):
                self._must[name][at] = self._may[name][at] = weight < 0

    def cap(self, row: _AtMost) -> Cap | None:
        """A rerun or a page-out weighs at least its least weight over the stages that are open to it."""
        weights: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
        for weight, name, (_, item) in self._open_terms(row):
            if name in ("R", "Mout") and weight > 0:
                weights[name, item].append(weight)
        least: dict[str, dict[int, float]] = {"R": {}, "Mout": {}}
        limit = row.limit - self.total(row, most=False)
        for (name, item), by_stage in weights.items():
            forced = int(self._must[name][:, item].sum())
            if len(by_stage) + forced == self._may[name][:, item].sum():
                least[name][item] = min(by_stage)
                limit += min(by_stage) * (forced - (name == "R"))  # a first run is no rerun
        is_useful = any(least.values()) and 0 <= limit < math.inf
        return Cap(least["R"], least["Mout"], limit) if is_useful else None

    def _most_steps(self) -> tuple[Ints, Ints]:
        """Reruns by operation, and page-outs by tensor."""
        return self._may["R"].sum(axis=0) - 1, self._may["Mout"].sum(axis=0)

    def ban(self) -> Cap | None:
        """On the reruns and page-outs for which no stage is left."""
        reruns, page_outs = (
            dict.fromkeys(np.flatnonzero((before > 0) & (now <= 0)).tolist(), 1.0)
            for before, now in zip(self._steps_before, self._most_steps(), strict=True)
        )
        return Cap(reruns, page_outs, 0) if reruns or page_outs else None

    def kept(self) -> Iterator[int]:
        """Those that each stage starts with until their last read, and that cannot be paged in for it."""
        m = self.m
        for i in np.flatnonzero(self._must["S"].any(axis=0) & m.frontier).tolist():
            stages = self._must["S"][m.maker[i] + 1 : m.problem.arrays.last_read[i] + 1, i]
            may_page = all(self._may[name][:, i].any() for name in ("Min", "Mout"))
            if stages.size and stages.all() and not may_page and m.problem.indexed.home[i] < 0:
                yield i


def _bounds(x: Any) -> tuple[float, float]:
    lower, upper = (x.value, x.value) if x.fixed else x.bounds
    return -math.inf if lower is None else lower, math.inf if upper is None else upper
