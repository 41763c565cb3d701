"""The loop that serves every formulation: solve, decode, replay, refine."""

import math
import time
import warnings
from collections import deque
from typing import Any

from remat_opt.clock import OutOfTime, enforcing
from remat_opt.graph import Ints
from remat_opt.model.heuristics import offer_greedy
from remat_opt.model.record import Record
from remat_opt.model.settings import Settings
from remat_opt.model.workbench import Workbench
from remat_opt.problem import relative_gap
from remat_opt.schedule import Schedule, as_schedule
from remat_opt.scheduling.runs import runs_of, tidy
from remat_opt.simulator import Replay, replay
from remat_opt.solvers import Outcome, Request, Solver

_FIRST_SLICE = 1.0  # in seconds, or in units of work
_NODES_PER_WORK = 30
_ROWS_PER_WORK = 10_000


class Rounds:
    """`advance` runs one round. `done` is set once another could add nothing."""

    def __init__(self, bench: Workbench, solver: Solver, settings: Settings, record: Record) -> None:
        self.bench, self.solver, self.settings, self.record = bench, solver, settings, record
        self.formulation, self.problem = bench.formulation, bench.problem
        changed_constraints, self.changed_objective = bench.user_changes()
        self.customised = changed_constraints or self.changed_objective
        self.allowed = {"recompute": self.formulation.recomputes, "paging": self.formulation.pages}
        self.done = False
        self.count = 0
        self.hint: Schedule | None = None  # the user's warm start
        self.seeds: deque[Ints] = deque(maxlen=1)  # the latest decoded runs, for the search to start from
        self.work = 0.0  # a repeatable measure of the effort so far
        # A solver that takes no warm start loses all its work when a slice ends.
        self._slice = _FIRST_SLICE if solver.honours("warm_start") else 10 * _FIRST_SLICE
        self._hurried = False  # a round ran out of its slice, so the next ones settle for a wider gap
        self._stats: dict[str, Any] = {"build_seconds": 0.0, "solve_seconds": 0.0}

    def advance(self) -> None:
        try:
            with enforcing(self.record.clock):
                self._advance()
        except OutOfTime:
            self.done = True

    def stats(self) -> dict[str, Any]:
        own = self.formulation.report(self.bench.block) if self.count and self.bench.is_built else {}
        return {**self._stats, "rounds": self.count, **own}

    def _advance(self) -> None:
        if self.count and self._cannot_improve():
            self.done = True
            return
        started = time.monotonic()
        block = self.bench.block
        block.seed, block.clock = self.settings.seed or 0, self.record.clock
        plan = self.formulation.next_round(block)
        request = self._request(plan.time_share, self._warm_start(block))
        self._stats.update(variables=block.nvariables(), constraints=block.nconstraints())
        started = self._clock_in("build_seconds", started)
        outcome = self.solver.solve(block, request)
        self.count += 1
        self.work += (
            0.01 + self._stats["constraints"] / _ROWS_PER_WORK + (0 if outcome.finished else self._slice)
        )
        started = self._clock_in("solve_seconds", started)

        decoded = self._take_solution(block) if outcome.has_solution else None
        if plan.proves and self.formulation.bound_class and not self.changed_objective:
            self.record.prove(outcome.bound * block.scale.cost)
        started = self._clock_in("solve_seconds", started)
        if self.record.clock.expired or (plan.proves and self._cannot_improve()):
            self.done = True
            return
        with self.bench.rewriting():
            refined = self.formulation.refine(block, self.problem, decoded)
        self._clock_in("build_seconds", started)
        self.done = not self._plan_next(refined, outcome, request)

    def _cannot_improve(self) -> bool:
        bound = self.record.given_order_bound
        return bound == math.inf or self.record.within_gap(bound)

    def _plan_next(self, refined: bool, outcome: Outcome, request: Request) -> bool:
        """Whether another round is worth it: on a refined model, or on the same one with more care."""
        if not self.formulation.is_relaxation:
            return refined
        if not outcome.finished:
            self._slice *= 1.4 if refined else 3
        self._hurried = refined and (self._hurried or not outcome.finished)
        return refined or (request.gap > self._final_gap if outcome.finished else self._slice < 1e6)

    @property
    def _final_gap(self) -> float:
        return self.record.gap / 2  # leaves the other half for repairs and rounding

    def _gap(self) -> float:
        """While the model is still too coarse, proving its optimum to the last digit is wasted."""
        record = self.record
        if self._slice == _FIRST_SLICE:
            return self._final_gap / 10  # it is quick so far, and the last digits come cheap
        if not self._hurried or record.best is None:
            return self._final_gap
        return max(self._final_gap, min(relative_gap(record.cost, record.given_order_bound) / 6, 0.002))

    def _warm_start(self, block: Any) -> bool:
        best = self.record.best
        schedule = best.schedule if best is not None else self.hint
        if schedule is None or not self.solver.honours("warm_start"):
            return False
        encoded = self.formulation.encode(block, self.problem, schedule)
        if not encoded and self.customised and schedule is self.hint:
            warnings.warn("The model cannot express the warm start, so it is not used.", stacklevel=1)
        return encoded

    def _request(self, time_share: float, warm_start: bool) -> Request:
        settings, clock = self.settings, self.record.clock
        seconds, nodes = time_share * clock.remaining, None
        if settings.work_limit is not None:
            work = self._slice if self.formulation.is_relaxation else settings.work_limit
            nodes = max(1, min(int(work * time_share * _NODES_PER_WORK), 2**30))
        elif self.formulation.is_relaxation:
            seconds = min(seconds, self._slice)
        threads = settings.threads
        if threads and self.formulation.is_relaxation:
            threads = max(1, threads - 1)  # one is the search's
        return Request(
            clock=clock,
            seconds=seconds,
            gap=self._gap(),
            threads=threads if self.solver.honours("threads") else None,
            seed=settings.seed,
            nodes=nodes,
            warm_start=warm_start,
            options=settings.options or {},
        )

    def _take_solution(self, block: Any) -> Replay:
        with enforcing(None):  # a solution found at the deadline is still wanted
            schedule = as_schedule(self.formulation.decode(block, self.problem))
        name = self.formulation.name
        judged = replay(self.problem, schedule)
        if self.customised or not judged._complete:  # a user's constraint may be about residency
            self.record.enter(judged, name)
            return judged
        self.record.offer(tidy(self.problem, schedule), name)
        if not judged.valid and self.formulation.is_relaxation:
            program = runs_of(self.problem, schedule)
            self.seeds.append(program)
            offer_greedy(self.record, program, f"{name}+greedy", **self.allowed)
        return judged

    def _clock_in(self, account: str, since: float) -> float:
        now = time.monotonic()
        self._stats[account] += now - since
        return now
