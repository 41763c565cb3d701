"""Methods that use no formulation. They prove nothing, unless the graph fits as it is."""

import math

from remat_opt.clock import Clock
from remat_opt.errors import OptionError, unknown
from remat_opt.model.driver import read_warm_start
from remat_opt.model.heuristics import offer_greedy
from remat_opt.model.infeasibility import explain_infeasibility
from remat_opt.model.methods import FORMULATIONS
from remat_opt.model.record import Record
from remat_opt.model.searching import MOVES_PER_WORK, Search, searching_beside
from remat_opt.model.settings import Settings
from remat_opt.model.verdict import Claims, conclude
from remat_opt.problem import Problem
from remat_opt.result import Result
from remat_opt.scheduling.runs import given_runs, schedule_from_runs


def solve_heuristically(
    problem: Problem, method: str, solver: object, settings: Settings, clock: Clock
) -> Result:
    if method != "search":
        raise OptionError(unknown("method", method, [*FORMULATIONS, "search"]))
    if problem.rules.storage is not None:
        raise OptionError(f"{method!r} does not page, so it has no use for a storage. Use an offload form.")
    if settings.options:
        raise OptionError(f"{method!r} calls no solver, so it has no use for raw options. Leave them out.")
    record = settings.new_record(problem, clock)
    record.offer(read_warm_start(problem, settings), "warm start")
    reason, moves = explain_infeasibility(problem, may_evict_run_once=False), 0
    try:
        if reason is None:
            moves = _search(record, settings)
    except KeyboardInterrupt:
        clock.interrupt()
    return conclude(record, Claims(method, infeasibility=reason), {"moves": moves})


def _search(record: Record, settings: Settings) -> int:
    problem = record.problem
    record.offer(schedule_from_runs(problem, given_runs(problem)), "given order")
    if record.closed:
        return 0
    offer_greedy(record, None, "greedy")
    searches = [Search(record, settings.seed or 0, stream) for stream in range(settings.cores)]
    with searching_beside(searches[1:]):
        searches[0].run(math.inf if settings.work_limit is None else settings.work_limit * MOVES_PER_WORK)
    return sum(search.moves for search in searches)
