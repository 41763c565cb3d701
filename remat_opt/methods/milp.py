"""The method that solves a formulation."""

from remat_opt._support.clock import enforcing
from remat_opt.core.bound import ANY_ORDER, GIVEN_ORDER, STAGED
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule, as_schedule
from remat_opt.encodings.runs import given_runs, schedule_from_runs
from remat_opt.engine.method import Method
from remat_opt.engine.session import Session
from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import Formulation
from remat_opt.formulations.side_constraints import require_writable
from remat_opt.formulations.staged import StagedModel
from remat_opt.formulations.staged.own_rows import OwnRows
from remat_opt.formulations.staged.values import write_schedule
from remat_opt.methods.assistance import NO_ASSISTANCE, Assistance, offer_greedy
from remat_opt.methods.borrowing import Lender
from remat_opt.methods.portfolio import run_portfolio
from remat_opt.methods.pyomo_model import PyomoModel
from remat_opt.methods.restricting import solve_restricted
from remat_opt.methods.rounds import Rounds
from remat_opt.simulator import replay
from remat_opt.solvers import Solver, holds

_ORDERS = (STAGED, GIVEN_ORDER, ANY_ORDER)
_ALL_ASSISTANCE = Assistance()


class Milp(Method):
    """One solve of a formulation, on the `model` that the user has seen or else on a new one."""

    uses_solver = True

    def __init__(
        self,
        formulation: Formulation,
        model: PyomoModel | None = None,
        assistance: Assistance = _ALL_ASSISTANCE,
    ) -> None:
        self.formulation, self.model, self.assistance = formulation, model, assistance
        self.bound_class = formulation.bound_class
        self.pages, self.recomputes = formulation.pages, formulation.recomputes
        self.takes_storage = formulation.pages or hasattr(formulation, "paging")  # even if switched off
        self.alternative = (
            None if formulation.name == formulation._for_any_size else formulation._for_any_size
        )

    @property
    def name(self) -> str:
        return self.formulation.name

    def prepare(self, session: Session) -> None:
        settings = session.settings
        check_formulation(self.formulation, session.problem)
        self._solver = Solver("highs" if settings.solver is None else settings.solver)
        self._solver.require(settings.explicit_controls, settings.options or {})
        session.solver = self._solver.name
        session.stats.update(build_seconds=0.0, solve_seconds=0.0, rounds=0)

    def run(self, session: Session) -> None:
        model = self.model or PyomoModel(session.problem, self.formulation)
        model.start(session.settings.seed or 0, session.clock)
        assistance = self.assistance if self.formulation._takes_assistance else NO_ASSISTANCE
        rounds = Rounds(model, self._solver, session, assistance)
        try:
            self._work(rounds)
        finally:
            rounds.report()
            model.finish()
        best = session.incumbent.best
        model.last_plan = None if best is None else best.schedule
        if model.is_lent and best is not None and session.incumbent.found_by != self.name:
            with enforcing(None):  # the variables hold the solution, as they do after any solve
                self.formulation.encode(model.block, session.problem, best.schedule)

    def _work(self, rounds: Rounds) -> None:
        session, formulation, model = rounds.session, self.formulation, rounds.model
        is_unknown = (
            model.is_from_scratch and formulation.bound_class is None and not formulation.is_relaxation
        )
        m = model.written if session.customised else None
        own = OwnRows(m) if isinstance(m, StagedModel) and not model.is_from_scratch else None
        if session.customised or is_unknown:
            session.screen = lambda schedule: _as_solution(model, own, schedule)
        # Under the user's own objective, or rows yet to come, only the solver knows what is best.
        takes_plans = not (rounds.changes.objective or (session.customised and model.adds_rows_later))
        if takes_plans:
            if formulation.bound_class is not None:
                session.offer(schedule_from_runs(session.problem, given_runs(session.problem)), "given order")
            session.offer(session.warm_start, "warm start")
        if session.is_settled:
            return
        if formulation.is_relaxation:
            run_portfolio(rounds)
        elif not formulation._borrows:
            rounds.run()
        elif formulation._runs_when_settled:
            offer_greedy(session, None, "greedy")
            # Held back, since a closed gap would end the solve before the formulation has anything to report.
            (lender := Lender(session, formulation, None, Milp)).run(as_it_goes=False)
            try:
                rounds.run()
            finally:
                lender.lend()
        else:
            lender = Lender(session, formulation, own.implied() if own else None, Milp)
            lender.run(as_it_goes=not session.customised)  # checking the user's rows takes time
            with enforcing(session.clock, strictly=False):
                lender.lend(plan=takes_plans, bound=session.states_bound)
                if takes_plans and not (session.is_settled or (rounds.is_over and session.incumbent.best)):
                    offer_greedy(session, None, "greedy", staged=True)
            if own is not None:
                solve_restricted(rounds, own, lender.plan)
            rounds.run()


def check_formulation(formulation: Formulation, problem: Problem) -> None:
    if formulation.bound_class not in (None, *_ORDERS):
        raise OptionError(unknown("bound_class", formulation.bound_class, _ORDERS))
    formulation.check(problem)
    require_writable(problem.rules.constraints, formulation.name)


def _as_solution(model: PyomoModel, own: OwnRows | None, schedule: Schedule) -> Schedule | None:
    """A schedule from outside a user's model counts only if it is a solution of that model, row by row."""
    if own is not None and own.m.is_outline:
        written = write_schedule(own.m, schedule)
        return written if written and replay(model.problem, written).valid and own.hold() else None
    block, formulation = model.block, model.formulation
    is_encoded = formulation.encode(block, model.problem, schedule)
    if is_encoded and (holds(block, tolerance=1e-9) if own is None else own.hold()):
        return as_schedule(formulation.decode(block, model.problem))
    return None
