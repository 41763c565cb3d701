"""The help that a relaxation gets from heuristics."""

from dataclasses import dataclass, replace

from remat_opt.core.bound import ANY_ORDER, GIVEN_ORDER, Bound
from remat_opt.core.graph import Ints
from remat_opt.core.tuning import EXHAUSTIVE_STATES, TIMED_STATES, TIMED_TENSORS
from remat_opt.encodings.runs import schedule_from_runs
from remat_opt.encodings.stages import schedule_from_stages, stages_of
from remat_opt.engine.session import Session
from remat_opt.heuristics.exhaustive import search_exhaustively
from remat_opt.heuristics.exhaustive_on_channels import search_on_channels
from remat_opt.heuristics.greedy import evict_greedily, greedy_ways


@dataclass(frozen=True, kw_only=True)
class Assistance:
    greedy: bool = True  # a first plan, by eviction
    repair: bool = True  # evict until a solution that overflows fits
    annealing: bool = True
    polishing: bool = True  # once the relaxation is hard, improve the best plan with small exact models
    refuting: bool = True  # while no plan is known, look for a local proof that there is none
    tightening: bool = True  # once a round runs out of its slice, add rows to the LP before going on
    any_order: bool = True  # under `reorder`, a second model that bounds every order
    exhaustive_tensors: int = 40  # a graph this small is searched through if the relaxation cannot settle it


NO_ASSISTANCE = Assistance(
    greedy=False,
    repair=False,
    annealing=False,
    polishing=False,
    refuting=False,
    tightening=False,
    any_order=False,
    exhaustive_tensors=0,
)


def offer_greedy(session: Session, program: Ints | None, found_by: str, *, staged: bool = False) -> None:
    """Make `program`, or the given order, fit by each kind of eviction that the session allows."""
    recompute, paging = session.target.reruns, session.target.paging
    for way in greedy_ways(session.problem, recompute=recompute, paging=paging, repairs=program is not None):
        schedule = evict_greedily(session.problem, program, **way)
        if staged and paging and schedule is not None:  # a stage pages in before its reruns, not among them
            schedule = schedule_from_stages(session.problem, stages_of(session.problem, schedule))
        session.offer(schedule, found_by)
        if session.clock.is_overdue or (session.clock.expired and session.incumbent.best is not None):
            return


def settle_exhaustively(session: Session) -> None:
    """Search a small graph through, as far as a limit on states allows."""
    problem, target = session.problem, session.target
    bound, runs = search_exhaustively(
        problem,
        recompute=target.reruns,
        paging=target.paging,
        cutoff=session.incumbent.cost,
        max_states=EXHAUSTIVE_STATES,
    )
    if runs is not None:
        session.offer(schedule_from_runs(problem, runs), "exhaustive")
    searched = replace(target, order=ANY_ORDER if problem.rules.reorder else GIVEN_ORDER)
    session.prove(Bound(bound, searched, "exhaustive"))
    # Stalls can make that plan late, and then the one that is on time may be all that there is.
    may_be_late = target.paging and problem.rules.channels and problem.rules.max_slowdown is not None
    can_be_timed = len(problem.graph) <= TIMED_TENSORS and not problem.graph.stored
    if may_be_late and can_be_timed and not session.is_settled:
        bound, schedule = search_on_channels(
            problem, recompute=target.reruns, cutoff=session.incumbent.cost, max_states=TIMED_STATES
        )
        session.offer(schedule, "exhaustive")
        session.prove(Bound(bound, searched, "exhaustive on channels"))
