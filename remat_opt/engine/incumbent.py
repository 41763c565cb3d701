"""The best plan and the bounds of one solve, checked against each other."""

import math
from dataclasses import replace

import numpy as np

from remat_opt._support.units import format_cost
from remat_opt.core.bound import ROUNDING_ERROR, Bound, ScheduleClass
from remat_opt.core.problem import Problem
from remat_opt.encodings.classes import class_of
from remat_opt.simulator import Replay

_SOLVER_TOLERANCE = 1e-6  # relative; a bound further above a valid plan than this is false


class Incumbent:
    """Only a schedule that the simulator accepts gets in, and it outranks any bound."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.best: Replay | None = None
        self.found_by: str | None = None
        self.lowest: Replay | None = None  # the lowest peak among the schedules that break a limit
        self.rejected: Replay | None = None  # the latest that cannot be run at all
        self.contradictions: list[str] = []
        self._bounds = [Bound(problem.base_cost, ScheduleClass(), "base cost")]
        self._discredited: set[str] = set()
        self._cost_step = _cost_step(problem)

    @property
    def cost(self) -> float:
        return math.inf if self.best is None else self.best.cost

    def add_plan(self, judged: Replay, found_by: str, *, wins_ties: bool = False) -> None:
        if judged.valid:
            self._withdraw_bounds_above(judged)
            if judged.cost < self.cost or (wins_ties and judged.cost == self.cost):
                self.best, self.found_by = judged, found_by
        elif not judged._complete:
            self.rejected = judged
        elif self.lowest is None or judged.peak_ram < self.lowest.peak_ram:
            self.lowest = judged

    def add_bound(self, bound: Bound) -> None:
        if bound.source in self._discredited or bound.value <= self.problem.base_cost:
            return
        self._bounds = [*self._bounds, replace(bound, value=self._sharpened(bound.value))]
        if self.best is not None:
            self._withdraw_bounds_above(self.best)

    def bound_on(self, schedules: ScheduleClass) -> Bound:
        """The highest bound that holds for these schedules."""
        return max((b for b in self._bounds if b.covers.includes(schedules)), key=lambda bound: bound.value)

    def _sharpened(self, value: float) -> float:
        """Less its rounding error, and then up to the next cost that a schedule can have."""
        if math.isfinite(value):
            value -= ROUNDING_ERROR * abs(value)
            if self._cost_step:
                value = math.ceil(value / self._cost_step - 1e-6) * self._cost_step
        too_slow = self.problem.rules.objective == "time" and value > self.problem.time_cap
        return math.inf if too_slow else value

    def _withdraw_bounds_above(self, plan: Replay) -> None:
        """A source that was wrong once is not believed again."""
        above = [bound for bound in self._bounds if bound.value > plan.cost * (1 + _SOLVER_TOLERANCE)]
        its_class = class_of(self.problem, plan.schedule) if above else ScheduleClass()
        for bound in above:
            if bound.covers.includes(its_class) and bound.source not in self._discredited:
                self._discredited.add(bound.source)
                claim = "fits" if bound.value == math.inf else f"costs less than {format_cost(bound.value)}"
                self.contradictions.append(
                    f"{bound.source!r} claimed that no schedule ({bound.covers}) {claim}, but a valid one "
                    f"costs {format_cost(plan.cost)}. Its bounds are withdrawn."
                )
                self._bounds = [other for other in self._bounds if other.source != bound.source]


def _cost_step(problem: Problem) -> int:
    """What every schedule's cost is a multiple of, or 0."""
    prices = problem.cost_parts
    return int(np.gcd.reduce(prices.astype(np.int64))) if problem.whole_costs and prices.max() < 2**53 else 0
