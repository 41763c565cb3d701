"""The help that a relaxation gets from methods that need no solver."""

from remat_opt.clock import OutOfTime, enforcing
from remat_opt.graph import Ints
from remat_opt.model.record import Record
from remat_opt.scheduling.greedy import GREEDY_WAYS, evict_greedily
from remat_opt.scheduling.runs import schedule_from_runs
from remat_opt.search.exhaustive import search_exhaustively

_EXHAUSTIVE_STATES = 150_000


def offer_greedy(
    record: Record, program: Ints | None, found_by: str, *, recompute: bool = True, paging: bool = False
) -> None:
    """Make `program`, or the given order, fit by each kind of eviction that is allowed."""
    ways = list(GREEDY_WAYS if recompute else GREEDY_WAYS[:1])
    if recompute and paging:  # either alone may keep a limit that the mix breaks
        ways += [{"recompute": False}, {"paging": False}]
    for way in ways:
        options = {"recompute": recompute, "paging": paging, **way}
        record.offer(evict_greedily(record.problem, program, **options), found_by)
        if record.clock.expired and record.best is not None:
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
