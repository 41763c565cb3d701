"""The best schedule and bound of one solve, shared by all that works on it."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from remat_opt.clock import Clock
from remat_opt.problem import Problem, relative_gap
from remat_opt.schedule import Schedule
from remat_opt.simulator import Replay, replay

_SOLVER_ERROR = 1e-9  # relative; what a bound may be short of by rounding alone


class Progress(NamedTuple):
    """The best cost and bound so far, either of which may be None, and the time since the call."""

    cost: float | None
    lower_bound: float | None
    seconds: float


class Record:
    """Only a schedule that the simulator accepts gets in. It stops the clock once the gap is closed."""

    def __init__(
        self,
        problem: Problem,
        clock: Clock,
        gap: float,
        progress: Callable[[Progress], object] | None,
        *,
        first_plan_only: bool,
    ) -> None:
        self.problem, self.clock, self.gap = problem, clock, gap
        self.best: Replay | None = None
        self.found_by: str | None = None
        self.lowest: Replay | None = None  # the lowest peak among the schedules that do not fit
        self.bound: float = problem.base_cost  # infinite once no schedule of the class can exist
        self.given_order_bound: float = problem.base_cost  # differs under `reorder`
        self._progress, self._first_plan_only = progress, first_plan_only
        self._lock = threading.RLock()
        self._cost_step = _cost_step(problem)

    @property
    def cost(self) -> float:
        return math.inf if self.best is None else self.best.cost

    @property
    def closed(self) -> bool:
        return self.bound == math.inf or self.within_gap(self.bound)

    def within_gap(self, bound: float) -> bool:
        return self.best is not None and relative_gap(self.cost, bound) <= max(self.gap, 10 * _SOLVER_ERROR)

    def offer(self, schedule: Schedule | None, found_by: str) -> None:
        if schedule is not None:
            self.enter(replay(self.problem, schedule), found_by)

    def enter(self, judged: Replay, found_by: str) -> None:
        with self._lock:
            if judged.valid and judged.cost < self.cost:
                self.best, self.found_by = judged, found_by
                self.bound = self._credible(self.bound)
                self._announce()
            elif judged._complete and (self.lowest is None or judged.peak_ram < self.lowest.peak_ram):
                self.lowest = judged

    def prove(self, bound: float, *, any_order: bool = False) -> None:
        """Take a solver's or a search's lower bound. Under `reorder` only infeasibility is passed on."""
        if math.isfinite(bound):
            bound -= _SOLVER_ERROR * abs(bound)
            if self._cost_step:
                bound = math.ceil(bound / self._cost_step - 1e-6) * self._cost_step
        if self.problem.rules.objective == "time" and bound > self.problem.time_cap:
            bound = math.inf  # even the quickest schedule is too slow
        with self._lock:
            self.given_order_bound = max(self.given_order_bound, bound)
            if not self.problem.rules.reorder or (any_order and bound == math.inf):
                bound = self._credible(bound)
                if bound > self.bound:
                    self.bound = bound
                    self._announce()

    def seal(self) -> None:
        """Let a thread that outlives the solve report nothing more."""
        with self._lock:
            self._progress = None

    def _credible(self, bound: float) -> float:
        """The simulator outranks the solver: a bound clearly above a valid schedule was wrong."""
        return min(bound, self.cost) if bound <= self.cost * (1 + 1e-6) else self.problem.base_cost

    def _announce(self) -> None:
        if self.closed or (self._first_plan_only and self.best is not None):
            self.clock.settle()
        if self._progress is not None:
            cost, bound = (None if value == math.inf else value for value in (self.cost, self.bound))
            self._progress(Progress(cost, bound, self.clock.elapsed))


def _cost_step(problem: Problem) -> int:
    """What every schedule's cost is a multiple of, or 0."""
    prices = np.nan_to_num(np.concatenate(problem.prices))
    return int(np.gcd.reduce(prices.astype(np.int64))) if problem.whole_costs and prices.max() < 2**53 else 0
