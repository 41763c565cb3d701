"""One solve from start to finish."""

from remat_opt.clock import Clock
from remat_opt.errors import OptionError, PlanError
from remat_opt.model.anytime import solve_anytime
from remat_opt.model.heuristics import offer_greedy
from remat_opt.model.infeasibility import explain_infeasibility
from remat_opt.model.rounds import Rounds
from remat_opt.model.settings import Settings
from remat_opt.model.verdict import Claims, conclude
from remat_opt.model.workbench import Workbench
from remat_opt.problem import Problem
from remat_opt.result import Result
from remat_opt.schedule import Schedule, as_schedule
from remat_opt.scheduling.runs import given_runs, runs_of, schedule_from_runs, tidy
from remat_opt.simulator import replay
from remat_opt.solvers import Solver


def solve_formulation(bench: Workbench, solver_choice: object, settings: Settings, clock: Clock) -> Result:
    problem, formulation = bench.problem, bench.formulation
    solver = Solver(solver_choice)
    solver.require(settings.explicit_controls, settings.options or {})
    record = settings.new_record(problem, clock)
    rounds = Rounds(bench, solver, settings, record)
    if rounds.customised and (formulation.is_relaxation or not formulation.takes_constraints):
        raise OptionError(
            f"The Pyomo model of {formulation.name!r} is a relaxation that heuristics complete, so it "
            "cannot be changed. Add constraints to a full model: build_model(..., formulation='checkmate')."
        )
    rounds.hint = read_warm_start(problem, settings, **rounds.allowed)
    reason = explain_infeasibility(problem, may_evict_run_once=formulation.pages)
    with clock.catching_interrupts():
        if reason is None:
            _work(rounds)
    claims = Claims(
        method=formulation.name,
        solver=solver.name,
        bound_class=None if rounds.changed_objective else formulation.bound_class,
        infeasibility=reason,
        customised=rounds.customised,
        restricted=not formulation.recomputes,
    )
    stats = rounds.stats() | ({} if formulation.recomputes else {"recompute": False})
    if bench.is_built:
        with bench.rewriting():
            formulation.restart(bench.block)
    return conclude(record, claims, stats)


def read_warm_start(
    problem: Problem, settings: Settings, *, recompute: bool = True, paging: bool = False
) -> Schedule | None:
    if settings.warm_start is None:
        return None
    schedule = as_schedule(settings.warm_start)
    judged = replay(problem, schedule)
    if not judged.valid:
        raise PlanError(f"The warm start is not valid here. {judged.message} Give one that fits, or none.")
    schedule = tidy(problem, schedule)
    runs, count = runs_of(problem, schedule), problem.operation_count
    if (not paging and (runs >= count).any()) or (not recompute and (runs < count).sum() > count):
        raise PlanError(
            "The warm start pages or recomputes, and this method does not. Give one that does not."
        )
    return schedule


def _work(rounds: Rounds) -> None:
    record, formulation, problem = rounds.record, rounds.formulation, rounds.problem
    if not rounds.customised and formulation.bound_class is not None:
        record.offer(schedule_from_runs(problem, given_runs(problem)), "given order")
    if record.closed:
        return
    if not rounds.customised:
        record.offer(rounds.hint, "warm start")
    if formulation.is_relaxation:
        offer_greedy(record, None, "greedy", **rounds.allowed)
        solve_anytime(rounds)
    else:
        while not rounds.done and not record.clock.expired:
            rounds.advance()
