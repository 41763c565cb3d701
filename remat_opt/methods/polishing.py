"""Improving the best plan with small exact models, where the relaxation cannot close the gap.

Annealing ends in many plans, each good in other places. A model that chooses among the reruns of two gets
the best of both. One that frees a window of operations makes changes that no few moves would reach.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from remat_opt._support.clock import OutOfTime
from remat_opt.core.graph import Ints
from remat_opt.core.tuning import (
    MOST_POLISHED_OPERATIONS,
    POLISHING_NODES,
    POLISHING_ROWS_PER_WORK,
    POLISHING_SECONDS,
    POLISHING_WINDOWS,
)
from remat_opt.encodings.candidates import Reruns, reruns_in, reruns_of_idle_inputs, with_candidates
from remat_opt.encodings.runs import first_runs, runs_of, schedule_from_runs
from remat_opt.engine.session import Session
from remat_opt.formulations.scale import Scale, scale_of
from remat_opt.formulations.subsequence import Subsequence
from remat_opt.solvers import Request, Solver


class Polisher:
    """Like `Rounds`, it advances step by step, and counts its work."""

    def __init__(self, session: Session, solver: Solver) -> None:
        self.session, self.solver, self.problem = session, solver, session.problem
        self.work = 0.0
        self.rivals: list[tuple[float, Ints]] = []  # plans with their costs; another thread may add to it
        self._windows: Iterator[tuple[range, int]] = iter(())
        self._swept = math.inf  # the cost of the plan for which the windows were listed

    @staticmethod
    def suits(session: Session) -> bool:
        """Its model knows only reruns and one budget."""
        problem, target = session.problem, session.target
        is_plain = not (target.paging or problem.rules.constraints or problem.has_separate_deadline)
        is_plain &= not (problem.graph.stored or problem.rules.offloads)
        return is_plain and target.reruns and problem.operation_count <= MOST_POLISHED_OPERATIONS

    @cached_property
    def _scale(self) -> Scale:
        return scale_of(self.problem)

    def advance(self) -> bool:
        """Solve one model. Returns whether there was one to try."""
        if (best := self.session.incumbent.best) is None:
            return False
        runs = runs_of(self.problem, best.schedule)
        if (candidates := self._from_rival(best.cost) or self._from_window(runs, best.cost)) is None:
            return False
        try:
            self._solve(runs, candidates)
        except OutOfTime:
            return False
        return True

    def _from_rival(self, best_cost: float) -> Reruns | None:
        while self.rivals:
            cost, runs = self.rivals.pop(min(range(len(self.rivals)), key=lambda k: self.rivals[k][0]))
            if cost > best_cost:
                return reruns_in(self.problem, runs)
        return None

    def _from_window(self, runs: Ints, cost: float) -> Reruns | None:
        window = next(self._windows, None)
        if window is None and cost < self._swept:
            self._windows, self._swept = self._sweep(runs), cost
            window = next(self._windows, None)
        return None if window is None else reruns_of_idle_inputs(self.problem, runs, *window)

    def _sweep(self, runs: Ints) -> Iterator[tuple[range, int]]:
        """Windows that overlap by half, around the operations that are rerun."""
        rerun = np.unique(runs[~first_runs(self.problem, runs)])
        for width, depth in POLISHING_WINDOWS:
            for middle in (np.unique((2 * rerun / width).round()) * width // 2).astype(int).tolist():
                yield range(middle - width // 2, middle + width // 2), depth

    def _solve(self, runs: Ints, candidates: Reruns) -> None:
        session, problem, settings = self.session, self.problem, self.session.settings
        longer, is_own = with_candidates(problem, runs, candidates)
        model = Subsequence(problem, self._scale, longer, ~first_runs(problem, longer), is_own)
        is_timed = settings.work_limit is None
        request = Request(
            clock=session.clock,
            gap=settings.wanted_gap,
            seconds=POLISHING_SECONDS if is_timed else math.inf,
            nodes=None if is_timed else POLISHING_NODES,
            threads=1 if self.solver.honours("threads") else None,
            seed=settings.seed,
            warm_start=self.solver.honours("warm_start"),
        )
        self.work += (len(longer) + model.block.nconstraints()) / POLISHING_ROWS_PER_WORK
        if self.solver.solve(model.block, request).has_solution:
            session.offer(schedule_from_runs(problem, model.decode()), "polishing")
