"""Looking for a proof that nothing fits, for as long as no plan is known."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from remat_opt._support.units import format_exact_bytes
from remat_opt.core.bound import Bound, ScheduleClass
from remat_opt.core.tuning import (
    FIRST_REFUTING_STEPS,
    HEAVY_THRESHOLDS,
    MOST_REFUTED_OPERATIONS,
    REFUTING_NODES,
    REFUTING_SECONDS,
    WORK_PER_REFUTING_STEP,
)
from remat_opt.engine.counting import name_of
from remat_opt.engine.session import Session
from remat_opt.engine.verdict import FIND_THE_LEAST, other_remedies
from remat_opt.formulations.last_heavy_run import last_heavy_run
from remat_opt.heuristics.dead_ends import look_for_dead_end
from remat_opt.solvers import Request, Solver

_UNPAGED = ScheduleClass(paging=False)


class Refuter:
    """Like `Rounds`, it advances step by step, and counts its work."""

    def __init__(self, session: Session, solver: Solver) -> None:
        self.session, self.solver, self.problem = session, solver, session.problem
        self.work, self._up_to = 0.0, 0
        self._steps: Iterator[str | None] | None = None if session.target.paging else self._reasons()

    @property
    def done(self) -> bool:
        return self._steps is None or self.session.incumbent.best is not None

    def take_first_steps(self) -> None:
        """They take a tenth of a second together, and often find the proof."""
        for _ in range(FIRST_REFUTING_STEPS):
            if not self.done:
                self.advance()
        self.work = 0.0

    def advance(self) -> None:
        assert self._steps is not None
        reason = next(self._steps, "")
        self.work += WORK_PER_REFUTING_STEP
        if reason is not None:
            self._steps = None
        if reason:
            budget = format_exact_bytes(self.problem.budget)
            remedy = f"Raise the budget{other_remedies(self.problem, _UNPAGED)}"
            proof = f"No schedule fits in {budget} without paging: {reason}. {remedy}. {FIND_THE_LEAST}"
            self.session.prove(Bound(math.inf, _UNPAGED, "local proof", proof, self._up_to))

    def _reasons(self) -> Iterator[str | None]:
        problem, footprints = self.problem, self.problem.indexed.footprints[:-1]
        dead_ends = self._dead_ends()
        yield from islice(dead_ends, FIRST_REFUTING_STEPS)
        if problem.indexed.footprints[-1] and problem.operation_count <= MOST_REFUTED_OPERATIONS:
            for least in np.unique(footprints)[::-1][:HEAVY_THRESHOLDS].tolist():
                heavy = np.flatnonzero(footprints >= least).tolist()
                is_stuck = (
                    self.solver.solve(last_heavy_run(problem, heavy), self._request()).bound == math.inf
                )
                yield (
                    f"when an operation as large as {name_of(problem, heavy[-1])} runs for the last time, "
                    "what the outputs are made from does not fit beside it"
                    if is_stuck
                    else None
                )
        yield from dead_ends

    def _dead_ends(self) -> Iterator[str | None]:
        problem = self.problem
        for end in look_for_dead_end(problem):
            if end is None:
                yield None
                continue
            self._up_to = problem.graph.fixed_ram + end.capacity - 1
            what = "the outputs"
            if end.operation < problem.operation_count:
                what = f"the inputs of operation {name_of(problem, end.operation)}"
            yield f"{what} cannot all be made without going over it"

    def _request(self) -> Request:
        is_timed = self.session.settings.work_limit is None
        return Request(
            clock=self.session.clock,
            gap=0.5,
            seconds=REFUTING_SECONDS if is_timed else math.inf,
            nodes=None if is_timed else REFUTING_NODES,
        )
