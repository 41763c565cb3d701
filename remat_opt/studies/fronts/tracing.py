"""`front`: solving where the plans and the bounds are furthest apart, until they meet everywhere."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from remat_opt._support.clock import Clock
from remat_opt._support.signals import interruptible
from remat_opt._support.units import Budget, format_exact_bytes
from remat_opt.api.solve import new_session, pose
from remat_opt.core.bound import Bound, is_proven
from remat_opt.core.constraint import Constraint
from remat_opt.core.problem import Problem, make_rules
from remat_opt.core.result import PLAN_FIELDS, Result
from remat_opt.core.storage import Storage
from remat_opt.core.tuning import (
    FIRST_FRONT_PIECES,
    FIRST_FRONT_SLICE,
    FRONT_SLICE_GROWTH,
    FRONT_SOLVE_GAP,
    LONGEST_FIRST_FRONT_SLICE,
)
from remat_opt.engine.settings import Settings
from remat_opt.errors import BudgetError, OptionError
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.methods.table import Choice, method_for
from remat_opt.studies.fronts.staircases import BoundStep, Front, Interval


@interruptible
def front(
    graph: GraphSource,
    least: Budget = "40%",
    most: Budget = "100%",
    method: Choice = None,
    *,
    solver: object = None,
    gap: float = 0.005,
    time_limit: float | None = None,
    reorder: bool = False,
    objective: str = "time",
    max_slowdown: float | None = None,
    storage: Storage | str | None = None,
    overlap: bool | None = None,
    channels: int | None = None,
    constraints: Iterable[Constraint] | None = None,
    threads: int | None = None,
    seed: int | None = None,
    progress: Callable[[Front], object] | None = None,
) -> Front:
    """A plan within `gap` of the optimum for every budget from `least` to `most`. The rest is as for `solve`.

    time_limit: seconds for the whole front, 60 by default. If they run out, it is true with a wider gap.
    progress: called with the front so far, after each solve.
    """
    settings = Settings(solver=solver, time_limit=time_limit, gap=gap, threads=threads, seed=seed)
    if not (progress is None or callable(progress)):
        raise OptionError(f"progress is {progress!r}. Give a function of one argument.")
    graph, clock = as_graph(graph), Clock(settings.seconds)
    least, most = graph.budget_bytes(least), graph.budget_bytes(most)
    if least > most:
        raise BudgetError(
            f"The least budget, {format_exact_bytes(least)}, is above the most, {format_exact_bytes(most)}. "
            "Give a smaller least, or a larger most."
        )
    rules = make_rules(reorder, objective, max_slowdown, storage, overlap, constraints, channels)
    problem = pose(graph, most, rules, clock, pages=method_for(method, rules.offloads).pages)
    tracer = _Tracer(problem, least, method, settings, clock)
    while True:
        if progress is not None:
            progress(tracer.front)
        if clock.expired or (budget := tracer.next_budget()) is None:
            return replace(tracer.front, seconds=clock.elapsed, interrupted=clock.interrupted)
        tracer.solve(budget)


class _Probe(NamedTuple):
    level: int  # of the pass that made it
    timed_out: bool


class _Tracer:
    """Works in passes, each with longer solves, so that a hard budget does not take the time of easy ones."""

    def __init__(
        self, problem: Problem, least: int, method: Choice, settings: Settings, clock: Clock
    ) -> None:
        self._problem, self._method, self._clock = problem, method, clock
        self._settings = replace(settings, gap=FRONT_SOLVE_GAP * settings.wanted_gap)
        self._slice = min(FIRST_FRONT_SLICE * clock.remaining, LONGEST_FIRST_FRONT_SLICE)
        self._level, self._halved = 0, Interval(0, 0, 0, 0)
        self._probes: dict[int, _Probe] = {}
        graph = problem.graph
        self.front = Front(
            least=least,
            most=problem.budget,
            wanted_gap=settings.wanted_gap,
            fixed_ram=graph.fixed_ram,
            base_peak=graph.base_peak,
            _blank=Result(status="no_solution", budget=None, base_cost=problem.base_cost),
        )
        self.solve(problem.budget)

    def solve(self, budget: int) -> None:
        front, method = self.front, method_for(self._method, self._problem.rules.offloads)
        clock = Clock(min(self._slice * FRONT_SLICE_GROWTH**self._level, self._clock.remaining))
        session = new_session(replace(self._problem, budget=budget), method, self._settings, clock)
        known, bound = front._plan_at(budget), front._bound_at(budget)
        if known is not None and known.covers == session.target:  # else there are rows that only it knows
            session.offer(known.schedule, known.found_by or method.name)
            session.prove(Bound(bound.cost, session.target, bound.by))
        result = session.run()
        self._probes[budget] = _Probe(self._level, clock.ran_out)
        result = replace(result, covers=session.target, interrupted=False, stats={})
        if result.peak_ram is not None:  # a row of the user's may depend on the budget
            front = front._with_plan(
                replace(result, budget=budget if session.customised else result.peak_ram)
            )
        if session.lower_bound == math.inf or not front.solves:
            blank = {name: getattr(front._blank, name) for name in ("status", "lower_bound", *PLAN_FIELDS)}
            blank = {} if session.lower_bound == math.inf else blank
            front = replace(front, _blank=replace(result, found_by=None, **blank))
        proven = session.bound
        up_to = min(max(budget, proven.up_to), front.most)
        front = front._with_bound(BoundStep(up_to, self._problem.as_cost(session.lower_bound), proven.source))
        self.front = replace(front, solves=front.solves + 1, seconds=self._clock.elapsed)

    def next_budget(self) -> int | None:
        front = self.front
        if front.least not in self._probes and not self._is_closed(front.intervals[0]):
            return front.least
        wide = sorted((x for x in front.intervals if not self._is_closed(x)), key=lambda x: -x.gap)
        while wide:
            for interval in wide:
                if (budget := self._budget_for(interval)) is not None:
                    return budget
            if not any(self._probes[end].timed_out for x in wide for end in self._ends(x)):
                return None  # the method does no better with more time
            self._level += 1
        return None

    def _is_closed(self, interval: Interval) -> bool:
        return is_proven(1, 1 - interval.gap, self.front.wanted_gap)

    def _ends(self, interval: Interval) -> list[int]:
        """The budgets solved in an interval, and the nearest on each side."""
        below = [x for x in self._probes if x <= interval.least]
        above = [x for x in self._probes if x >= interval.most]
        first, last = max(below, default=interval.least), min(above, default=interval.most)
        return sorted(x for x in self._probes if first <= x <= last)

    def _budget_for(self, interval: Interval) -> int | None:
        """Where a solve may narrow this gap, in this pass."""
        front, ends = self.front, self._ends(interval)
        own_gaps = {end: front._interval(end, end).gap for end in ends}
        inside = [end for end in ends if interval.least <= end <= interval.most]
        edges = [interval.least - 1, *inside, interval.most + 1]
        first, last = max(pairwise(edges), key=lambda pair: pair[1] - pair[0])
        is_long = (last - first) * FIRST_FRONT_PIECES * 2**self._level > front.most - front.least
        if last - first > 1 and (is_long or interval.gap > 1.5 * max(own_gaps.values())):
            return self._between(interval._replace(least=first + 1, most=last - 1))
        again = [x for x in ends if self._probes[x].timed_out and self._probes[x].level < self._level]
        return max(again, key=lambda end: (own_gaps[end], end), default=None)

    def _between(self, interval: Interval) -> int:
        """The cost falls in jumps, and a solve just below a plan's peak finds one where halving would not."""
        if interval.least - 1 == self.front.none_fits_in and interval.least - 1 not in self._probes:
            return interval.least  # a proof has shown where it stops holding
        halved, self._halved = self._halved, interval
        is_stuck = halved.least <= interval.least <= halved.most and interval.gap > 0.8 * halved.gap
        if is_stuck and any(plan.budget == interval.most + 1 for plan in self.front.plans):
            self._halved = Interval(0, 0, 0, 0)
            return interval.most
        pieces = max(2, math.ceil(interval.gap / max(0.9 * self.front.wanted_gap, 1e-9)))
        return interval.least + (interval.most - interval.least) * (pieces - pieces // 2) // pieces
