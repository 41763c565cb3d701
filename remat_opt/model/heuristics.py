"""The help that a relaxation gets from methods that need no solver."""

from remat_opt.clock import OutOfTime, enforcing
from remat_opt.formulations import Formulation
from remat_opt.graph import Ints
from remat_opt.model.record import Record
from remat_opt.scheduling.greedy import evict_greedily
from remat_opt.scheduling.runs import schedule_from_runs
from remat_opt.search.exhaustive import search_exhaustively

_EXHAUSTIVE_STATES = 150_000


def offer_greedy(record: Record, formulation: Formulation, program: Ints | None, found_by: str) -> None:
    """Make `program`, or the given order, fit by each kind of eviction that the formulation allows."""
    ways = [(formulation.recomputes, formulation.pages, True)]
    if formulation.recomputes:
        ways.append((True, formulation.pages, False))
    if formulation.recomputes and formulation.pages:  # either alone may keep a limit that the mix breaks
        ways += [(False, True, True), (True, False, True)]
    for recompute, paging, look_back in ways:
        schedule = evict_greedily(
            record.problem, program, recompute=recompute, paging=paging, look_back=look_back
        )
        record.offer(schedule, found_by)
        if record.clock.expired:
            return


def settle_exhaustively(record: Record, *, recompute: bool, paging: bool) -> bool:
    """Search a small graph through. Returns whether that left nothing to find."""
    problem = record.problem
    try:
        with enforcing(record.clock):
            bound, runs = search_exhaustively(
                problem, recompute=recompute, paging=paging, cutoff=record.cost, max_states=_EXHAUSTIVE_STATES
            )
    except OutOfTime:
        return False
    if runs is not None:
        record.offer(schedule_from_runs(problem, runs), "exhaustive")
    record.prove(bound, any_order=True)
    return record.closed or record.within_gap(bound)
