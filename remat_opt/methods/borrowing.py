"""A full model's start: the plan and the bound of the adaptive form, told what the user's own rows imply.

Staged schedules are in the given order, and added rows only remove schedules. So that bound holds for the
full model and for any variant with its objective. That plan counts if it is staged and keeps the rows.
"""

from collections.abc import Callable
from dataclasses import replace

from remat_opt._support.clock import Clock
from remat_opt.core.bound import STAGED
from remat_opt.core.constraint import Constraint
from remat_opt.core.schedule import Schedule
from remat_opt.core.tuning import BORROWING_SHARE, MOST_BORROWING_SECONDS
from remat_opt.encodings.classes import class_of
from remat_opt.encodings.runs import tidy
from remat_opt.encodings.stages import schedule_from_stages, stages_of
from remat_opt.engine.method import Method
from remat_opt.engine.session import Session
from remat_opt.formulations import Adaptive, AdaptiveOffload, Formulation
from remat_opt.solvers import SOLVERS


class Lender:
    """A solve of the adaptive form, inside a full model's."""

    def __init__(
        self,
        session: Session,
        formulation: Formulation,
        implied: Constraint | None,
        method_for: Callable[[Formulation], Method],
    ) -> None:
        self._borrower, self._is_implied = session, implied is not None
        problem, settings = session.problem, session.settings
        pages, recomputes = formulation.pages, formulation.recomputes
        is_plain = recomputes and not (pages or problem.rules.offloads)
        adaptive = Adaptive() if is_plain else AdaptiveOffload(paging=pages, recompute=recomputes)
        rules = replace(
            problem.rules,
            reorder=getattr(formulation, "stage_rule", "frontier") != "frontier",
            constraints=(*problem.rules.constraints, *filter(None, [implied])),
        )
        is_timed, is_known = settings.work_limit is None, str(settings.solver).lower() in SOLVERS
        settings = replace(
            settings,
            solver=settings.solver if is_known else None,  # another may take only LPs
            work_limit=settings.work_limit and BORROWING_SHARE * settings.work_limit,
            warm_start=None,
            options=settings.options if is_known else None,
            progress=None,
        )
        seconds = BORROWING_SHARE * session.clock.remaining
        self._arguments = replace(problem, rules=rules), method_for(adaptive), settings
        self._seconds = min(seconds, MOST_BORROWING_SECONDS) if is_timed else seconds
        self._plan: Schedule | None = None

    def run(self, *, as_it_goes: bool) -> None:
        problem, method, settings = self._arguments
        settings = replace(settings, progress=(lambda _: self.lend()) if as_it_goes else None)
        self.session = Session(problem, method, settings, Clock(self._seconds))
        self.session.run()
        if settings.solver is not None:
            self._borrower.solver = self.session.solver  # `auto` may have moved on
        self._borrower.notes += self.session.notes

    @property
    def plan(self) -> Schedule | None:
        """Its best, which may break the user's rows."""
        best = self.session.incumbent.best
        return None if best is None else best.schedule

    def lend(self, *, plan: bool = True, bound: bool = True) -> None:
        borrower, proven, schedule = self._borrower, self.session.bound, self.plan
        if plan and schedule is not None and schedule is not self._plan:
            self._plan, problem = schedule, borrower.problem
            if not self.session.problem.rules.reorder and class_of(problem, schedule).order != STAGED:
                schedule = tidy(problem, schedule_from_stages(problem, stages_of(problem, schedule)))
            borrower.offer(schedule, self.session.incumbent.found_by or self.session.method.name)
        if self._is_implied and proven.covers.constrained:  # its reason would speak of constraints
            proven = replace(proven, covers=replace(proven.covers, order=STAGED), reason="")
        if bound:
            borrower.prove(proven)
