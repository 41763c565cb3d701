"""The loop that serves every formulation: solve, decode, replay, refine."""

import math
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from remat_opt._support.clock import Clock, OutOfTime, enforcing
from remat_opt.core.bound import Bound, relative_gap
from remat_opt.core.graph import Ints
from remat_opt.core.schedule import as_schedule
from remat_opt.core.tuning import (
    FIRST_SLICE,
    FRUITFUL_GAIN,
    HARD_AFTER,
    HURRIED_GAP,
    LP_ROWS_PER_WORK,
    MOST_ROWS_TO_BRANCH,
    NODES_PER_WORK,
    ROWS_PER_WORK,
    SLICE_IN_LPS,
    WORK_PER_ROUND,
)
from remat_opt.encodings.runs import runs_of, tidy
from remat_opt.engine.session import Session
from remat_opt.errors import OptionError
from remat_opt.formulations.base import Round
from remat_opt.formulations.context import Hints
from remat_opt.methods.assistance import Assistance, offer_greedy
from remat_opt.methods.pyomo_model import Changes, PyomoModel
from remat_opt.simulator import Replay, replay
from remat_opt.solvers import Outcome, Request, Solver, holds

_LAST_SLICE = 1e6


class Rounds:
    """`advance` runs one round. `done` is set once another could add nothing."""

    def __init__(
        self,
        model: PyomoModel,
        solver: Solver,
        session: Session,
        assistance: Assistance,
        overflowing: deque[Ints] | None = None,
    ) -> None:
        self.model, self.solver, self.session, self.assistance = model, solver, session, assistance
        self.formulation, self.problem = model.formulation, model.problem
        self.done = False
        self.time_share = 1.0  # of what remains, the most that a MILP may take once the model is hard
        self.count = self._fruitless = 0
        self.work = 0.0  # a repeatable measure of the effort so far
        # The latest solution that was over the budget, for a search to start from.
        self.overflowing: deque[Ints] = deque(maxlen=1) if overflowing is None else overflowing
        # A solver that takes no warm start loses all its work when a slice ends.
        self._slice = FIRST_SLICE if solver.honours("warm_start") else 10 * FIRST_SLICE
        self._hurried = False  # a round ran out of its slice, so the next ones settle for a wider gap
        with self._timing("build_seconds"):
            self.changes = self._allowed_changes()
        if any(self.changes):
            session.customise()
        session.states_bound &= not self.changes.objective
        # The schedules that the model's bounds cover.
        self._covers = replace(session.target, order=self.formulation.bound_class or session.target.order)

    @property
    def is_over(self) -> bool:
        return self.session.clock.expired or self._has_nothing_better()

    @property
    def is_hard(self) -> bool:
        """Whether rounds have run out of their slices with little to show."""
        return self._fruitless >= HARD_AFTER

    def run(self) -> None:
        while not (self.done or self.is_over):
            self.advance()

    def advance(self) -> None:
        try:
            self.done = self._has_nothing_better() or not self.run_round()
        except OutOfTime:
            self.done = True

    def report(self) -> None:
        """Add to the result what is known of the rounds."""
        own = self.formulation.report(self.model.block) if self.count and self.model.is_built else {}
        self.session.stats.update(own)
        if self.count:
            self.session.solver = self.solver.name  # `auto` may have moved on

    def run_round(self, restricted: Round | None = None) -> bool:
        """Returns whether another is worth it. `restricted` says how to run it, with variables fixed."""
        session, model, bound_before = self.session, self.model, self._bound
        with self._timing("build_seconds"):
            block = model.block
            with model.rewriting():
                plan = self.formulation.next_round(block)
            plan = restricted or plan
            is_linear = model.context.model is not None and model.context.model.is_linear_for_now
            request = self._request(plan.time_share, not is_linear and self._write_warm_start())
            if is_linear:  # an LP that is cut short yields nothing
                tightens = not session.target.paging  # else the solution is wanted, as whole as can be
                request = replace(request, seconds=math.inf, nodes=None, duals=tightens, roughly=tightens)
            session.stats.update(variables=block.nvariables(), constraints=block.nconstraints())
        with self._timing("solve_seconds"):
            started = time.monotonic()
            outcome = self.solver.solve(block, request)
            self.count += 1
            session.stats["rounds"] += 1
            self.work += WORK_PER_ROUND + session.stats["constraints"] / ROWS_PER_WORK
            self.work += 0 if outcome.finished else self._slice
            if is_linear:
                self._note_lp(time.monotonic() - started)
            decoded = self._decode() if outcome.has_solution else None
            # A subclass's `refine` may add a row against this very solution, so it is asked first.
            refined = self._refine(decoded, deadline=None) if model.adds_rows_later else None
            if decoded is not None and not (refined and session.customised and not holds(block)):
                self._enter(decoded, outcome, is_linear)
        if outcome.note and outcome.note not in session.notes:
            session.notes.append(outcome.note)
        # Our own rounds may well be infeasible. In a user's model that can be a mistake.
        if outcome.bound < math.inf or (not restricted and (session.customised or model.is_from_scratch)):
            session.solvers_verdict = outcome.verdict
        if plan.proves and session.states_bound:
            session.prove(
                Bound(outcome.bound * model.context.scale.cost, self._covers, self.formulation.name)
            )
        if session.clock.expired or (plan.proves and self._has_nothing_better()):
            return False
        still_open = session.incumbent.cost - bound_before
        self._fruitless += not outcome.finished and self._bound - bound_before < FRUITFUL_GAIN * still_open
        model.context._hints = self._hints(outcome)
        with self._timing("build_seconds"):
            refined = self._refine(decoded, session.clock) if refined is None else refined
        model.context.round += 1
        return self._plan_next(refined, outcome, request)

    def _note_lp(self, seconds: float) -> None:
        """The MILP that follows needs a slice in which to get well past its LP."""
        work = (self.session.stats["constraints"] / LP_ROWS_PER_WORK) ** 2
        self.work += work
        if self.session.stats["constraints"] > MOST_ROWS_TO_BRANCH:
            self._slice = min(self._slice, 2 * FIRST_SLICE)
            return
        self._slice = max(
            self._slice, SLICE_IN_LPS * (seconds if self.session.settings.work_limit is None else work)
        )

    def _hints(self, outcome: Outcome) -> Hints:
        is_hard = self.assistance.tightening and self.is_hard
        return Hints(is_hard, outcome.finished, self.session.incumbent.best, outcome.duals)

    def _refine(self, decoded: Replay | None, deadline: Clock | None) -> bool:
        block = self.model.block
        with enforcing(deadline), self.model.rewriting():
            refined = self.formulation.refine(block, self.problem, decoded)
        if self.formulation.is_relaxation:
            self._allowed_changes()
        return refined

    def _allowed_changes(self) -> Changes:
        changes, formulation = self.model.changes(), self.formulation
        if any(changes) and self.model.is_closed:
            raise OptionError(
                f"The Pyomo model of {formulation.name!r} is a relaxation that heuristics complete, so a "
                "change to it, in a subclass or through model.pyomo, would not bind the plan. Change a full "
                "model: build_model(..., formulation='checkmate')."
            )
        return changes

    @property
    def _bound(self) -> float:
        return self.session.incumbent.bound_on(self._covers).value

    def _has_nothing_better(self) -> bool:
        is_informed = self.count > 0 or self.formulation._borrows
        return is_informed and self.session.has_nothing_better(self._covers)

    def _plan_next(self, refined: bool, outcome: Outcome, request: Request) -> bool:
        """Whether another round is worth it: on a refined model, or on the same one with more care."""
        if not self.formulation.is_relaxation:
            return refined
        if not outcome.finished:
            self._slice *= 1.4 if refined else 3
        self._hurried = refined and (self._hurried or not outcome.finished)
        return refined or (request.gap > self._final_gap if outcome.finished else self._slice < _LAST_SLICE)

    @property
    def _final_gap(self) -> float:
        return self.session.settings.wanted_gap / 2  # leaves the other half for repairs and rounding

    def _gap(self) -> float:
        """While the model is still too coarse, proving its optimum to the last digit is wasted."""
        incumbent = self.session.incumbent
        if self._slice == FIRST_SLICE:
            return self._final_gap / 10  # it is quick so far, and the last digits come cheap
        if not self._hurried or incumbent.best is None:
            return self._final_gap
        still_open = relative_gap(incumbent.cost, self._bound)
        return max(self._final_gap, min(still_open / 6, HURRIED_GAP))

    def _write_warm_start(self) -> bool:
        best = self.session.incumbent.best
        schedule = best.schedule if best is not None else self.session.warm_start
        if schedule is None or not self.solver.honours("warm_start"):
            return False
        encoded = self.formulation.encode(self.model.block, self.problem, schedule)
        if not encoded and best is None:
            warnings.warn("The model cannot express the warm start, so it is not used.", stacklevel=1)
        return encoded

    def _request(self, time_share: float, warm_start: bool) -> Request:
        settings, clock = self.session.settings, self.session.clock
        seconds, nodes = time_share * clock.remaining, None
        if settings.work_limit is not None:
            work = self._slice if self.formulation.is_relaxation else settings.work_limit
            nodes = max(1, min(int(work * time_share * NODES_PER_WORK), 2**30))
        elif self.formulation.is_relaxation:
            seconds = min(seconds * (self.time_share if self.is_hard else 1), self._slice)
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

    def _decode(self) -> Replay:
        # A solution found at the deadline is still wanted.
        with enforcing(self.session.clock, strictly=False):
            schedule = as_schedule(self.formulation.decode(self.model.block, self.problem))
        return replay(self.problem, schedule)

    def _enter(self, judged: Replay, outcome: Outcome, is_linear: bool) -> None:
        session, name, schedule = self.session, self.formulation.name, judged.schedule
        if session.customised or not judged._complete:  # a user's row may be about residency, so no tidying
            session.enter(judged, name)
            return
        # A full model that finishes gets the credit for a plan as cheap as its greedy start.
        wins_ties = outcome.finished and self.formulation._borrows and session.incumbent.found_by == "greedy"
        session.enter(replay(self.problem, tidy(self.problem, schedule)), name, wins_ties=wins_ties)
        if not judged.valid and self.formulation.is_relaxation and self.assistance.repair:
            program = runs_of(self.problem, schedule)
            if not (is_linear and self.overflowing):  # a whole solution is the better start
                self.overflowing.append(program)
            offer_greedy(session, program, f"{name}+greedy")
        elif self.problem.rules.channels is not None:  # it stalls more than the model sees
            self.overflowing.append(runs_of(self.problem, schedule))

    @contextmanager
    def _timing(self, account: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.session.stats[account] += time.monotonic() - started
