"""The method `search`."""

import math
from dataclasses import dataclass

from remat_opt.core.tuning import MOVES_PER_WORK
from remat_opt.encodings.runs import given_runs, schedule_from_runs
from remat_opt.engine.method import Method
from remat_opt.engine.session import Session
from remat_opt.methods.assistance import offer_greedy
from remat_opt.methods.cooling import Search
from remat_opt.methods.paging_search import PagingSearch


@dataclass(frozen=True)
class SearchAlone(Method):
    """Annealing over schedules, with no solver and no bound.

    paging: whether it pages too. Named as "search", it does where a storage or channels are given.
    """

    name = "search"

    paging: bool = False

    def __post_init__(self) -> None:
        vars(self).update(pages=self.paging, takes_storage=self.paging)

    def prepare(self, session: Session) -> None:
        if self.paging:
            session.problem.require_transfer_costs()
        session.settings.refuse(self.name, "options")
        session.stats["moves"] = 0

    def run(self, session: Session) -> None:
        problem, settings = session.problem, session.settings
        session.offer(session.warm_start, "warm start")
        session.offer(schedule_from_runs(problem, given_runs(problem)), "given order")
        if session.is_settled:
            return
        offer_greedy(session, None, "greedy")
        kind = PagingSearch if self.paging else Search
        first, *others = searches = [
            kind(session, stream, is_alone=not stream) for stream in range(settings.cores)
        ]
        try:
            with session.running_beside([search.run for search in others]):
                first.run(math.inf if settings.work_limit is None else settings.work_limit * MOVES_PER_WORK)
        finally:
            session.stats["moves"] = sum(search.moves for search in searches)
