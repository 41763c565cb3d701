"""Methods that use no formulation. They prove nothing, unless their plan recomputes nothing."""

import math
from dataclasses import replace
from typing import Any

from remat_opt.baselines.base import Baseline
from remat_opt.clock import Clock, OutOfTime, check_time, enforcing
from remat_opt.errors import OptionError
from remat_opt.graph import Ints
from remat_opt.model.driver import read_warm_start
from remat_opt.model.heuristics import offer_greedy
from remat_opt.model.infeasibility import explain_infeasibility
from remat_opt.model.methods import SearchAlone
from remat_opt.model.searching import MOVES_PER_WORK, Search, searching_beside
from remat_opt.model.settings import Settings
from remat_opt.model.verdict import Claims, conclude
from remat_opt.problem import Problem
from remat_opt.result import Result
from remat_opt.scheduling.runs import given_runs, schedule_from_runs
from remat_opt.simulator import Replay, replay


def solve_by_search(problem: Problem, settings: Settings, clock: Clock) -> Result:
    _refuse(SearchAlone.name, options=settings.options)
    record = settings.new_record(problem, clock)
    record.offer(read_warm_start(problem, settings), "warm start")
    reason = explain_infeasibility(problem, may_evict_run_once=False)
    searches = [Search(record, settings.seed or 0, stream) for stream in range(settings.cores)]
    with clock.catching_interrupts():
        record.offer(schedule_from_runs(problem, given_runs(problem)), "given order")
        if reason is None and not record.closed:
            offer_greedy(record, None, "greedy")
            with searching_beside(searches[1:]):
                searches[0].run(
                    math.inf if settings.work_limit is None else settings.work_limit * MOVES_PER_WORK
                )
    stats = {"moves": sum(search.moves for search in searches)}
    return conclude(record, Claims(SearchAlone.name, infeasibility=reason), stats)


def solve_by_baseline(problem: Problem, baseline: Baseline, settings: Settings, clock: Clock) -> Result:
    _refuse(baseline.name, options=settings.options, warm_start=settings.warm_start)
    if baseline.reorders:
        problem = replace(problem, rules=replace(problem.rules, reorder=True))
    record = settings.new_record(problem, clock)
    stats: dict[str, Any] = {}

    def attempt(runs: Ints, **facts: Any) -> Replay:
        judged = replay(problem, schedule_from_runs(problem, runs))
        record.enter(judged, baseline.name)
        if judged is (record.best or record.lowest):
            stats.update(facts)
        check_time()
        return judged

    try:
        with clock.catching_interrupts(), enforcing(clock):
            baseline.propose(problem, attempt)
    except OutOfTime:
        pass  # the best setting so far stands
    result = conclude(record, Claims(baseline.name), stats)
    has_backward_pass = any(node.backward for node in problem.graph.operations)
    if result.schedule is None and baseline.needs_backward_pass and not has_backward_pass:
        why = f" {baseline.name!r} recomputes for the backward pass, and no node is marked backward."
        return replace(result, message=result.message + why)
    return result


def _refuse(method: str, **given: object) -> None:
    for name, value in given.items():
        if value:
            raise OptionError(f"The method {method!r} has no use for {name}. Leave it out.")
