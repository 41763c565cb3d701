"""The default: a relaxation and the heuristics together, until the gap closes or the limit is reached.

The relaxation's decoded solutions seed the search, and the best schedule is its warm start.
"""

import math
import time

from remat_opt._support import jit
from remat_opt.core.tuning import (
    FIRST_HEAD_START_SECONDS,
    FRUITLESS_GAIN,
    GIVEN_ORDER_LEAD,
    HEAD_START_SECONDS,
    HEAD_START_WORK,
    LONG_ROUND_SECONDS,
    MOVES_PER_WORK,
    POLISHING_SHARE,
    REFUTING_DELAY,
    ROUNDS_BEFORE_EXHAUSTIVE,
)
from remat_opt.formulations import Adaptive
from remat_opt.formulations.any_order import AnyOrder
from remat_opt.methods.assistance import offer_greedy, settle_exhaustively
from remat_opt.methods.cooling import Search
from remat_opt.methods.paging_search import PagingSearch
from remat_opt.methods.polishing import Polisher
from remat_opt.methods.pyomo_model import PyomoModel
from remat_opt.methods.refuting import Refuter
from remat_opt.methods.rounds import Rounds


def run_portfolio(given: Rounds) -> None:
    session = given.session
    if given.assistance.greedy:
        offer_greedy(session, None, "greedy")
    loops = _Loops(given)
    # Paging has a model that closes the gap by itself, unless a plan can take longer than the model sees,
    # or stored tensors keep RAM tight all through the step.
    problem = session.problem
    is_timed = problem.rules.channels is not None or problem.has_separate_deadline
    searches_paging = session.target.paging and (is_timed or bool(problem.graph.stored))
    kind = PagingSearch if searches_paging else Search
    # Where transfers block, a solution that overflows is further from a good plan than the best one is.
    ends = loops.polisher.rivals if loops.polisher else None
    search = kind(session, 0, None if searches_paging and not is_timed else given.overflowing, ends)
    if not (
        given.assistance.annealing
        and (searches_paging or (session.target.reruns and not session.target.paging))
    ):
        _refine(loops, None, shares_core=False)
    elif session.settings.cores == 1:
        _refine(loops, search, shares_core=True)
        search.run(loops.work_left(search) * MOVES_PER_WORK)
    else:
        delay = HEAD_START_SECONDS if jit.is_loaded() else FIRST_HEAD_START_SECONDS
        with session.running_beside([search.run], delay=min(delay, session.clock.remaining / 5)):
            _refine(loops, second := kind(session, stream=1, ends=ends), shares_core=False)
            second.run()


class _Loops:
    """The given order's rounds, those that bound every order, and the search for a proof that none fits."""

    def __init__(self, given: Rounds) -> None:
        self.given, self.session = given, given.session
        self.rounds = [given]
        session, formulation = given.session, given.formulation
        if session.problem.rules.reorder and isinstance(formulation, Adaptive) and given.assistance.any_order:
            bounding = AnyOrder(paging=formulation.pages, recompute=formulation.recomputes)
            model = PyomoModel(session.problem, bounding)
            model.start(session.settings.seed or 0, session.clock)
            self.rounds.append(Rounds(model, given.solver, session, given.assistance, given.overflowing))
        refuters = [Refuter(session, given.solver)] if given.assistance.refuting else []
        for refuter in refuters:
            refuter.take_first_steps()
        self.all: list[Rounds | Refuter] = [*self.rounds, *refuters]
        self.polisher, self._polished = None, 0.0
        if given.assistance.polishing and Polisher.suits(session):
            self.polisher = Polisher(session, given.solver)
            for rounds in self.rounds:
                rounds.time_share = 1 - POLISHING_SHARE

    @property
    def count(self) -> int:
        return sum(rounds.count for rounds in self.rounds)

    @property
    def work(self) -> float:
        return sum(rounds.work for rounds in self.all) + (self.polisher.work if self.polisher else 0)

    def next_due(self) -> Rounds | Refuter | None:
        def spent(loop: Rounds | Refuter) -> float:
            if isinstance(loop, Refuter):
                return REFUTING_DELAY - GIVEN_ORDER_LEAD + loop.work / 2
            return loop.work - GIVEN_ORDER_LEAD * (loop is self.given)

        return min((loop for loop in self.all if not loop.done), key=spent, default=None)

    def polish(self) -> None:
        """For its share of the time so far, or under a limit on work, of the work."""
        polisher, clock = self.polisher, self.session.clock
        while polisher and self.given.is_hard and not clock.expired:
            spent = (self._polished, clock.elapsed)
            own, whole = spent if self.session.settings.work_limit is None else (polisher.work, self.work)
            if own > POLISHING_SHARE * whole or not polisher.advance():
                return
            self._polished += clock.elapsed - spent[1]

    def work_left(self, search: Search | None) -> float:
        limit = self.session.settings.work_limit
        if limit is None:
            return math.inf
        return limit - self.work - (search.moves / MOVES_PER_WORK if search else 0)


def _refine(loops: _Loops, search: Search | None, *, shares_core: bool) -> None:
    """Run rounds for as long as they can help. The search follows each, or each fruitless one."""
    session, given = loops.session, loops.given
    may_exhaust = len(session.problem.graph) <= given.assistance.exhaustive_tensors
    while not session.clock.expired and (loop := loops.next_due()) and loops.work_left(search) > 0:
        started, bound = time.monotonic(), session.lower_bound
        loop.advance()
        is_stuck = all(x.done for x in loops.rounds) or loops.count >= ROUNDS_BEFORE_EXHAUSTIVE
        if may_exhaust and is_stuck and not session.clock.expired:
            may_exhaust = False
            settle_exhaustively(session)
        seconds, gain = time.monotonic() - started, session.lower_bound - bound
        loops.polish()
        if search is None or loops.work <= HEAD_START_WORK:
            continue
        if session.settings.work_limit is not None:
            share = loops.work - search.moves / MOVES_PER_WORK
            search.run(min(share, loops.work_left(search)) * MOVES_PER_WORK)
        elif shares_core or (
            seconds > LONG_ROUND_SECONDS and gain < FRUITLESS_GAIN * (session.incumbent.cost - bound)
        ):
            search.run(seconds * MOVES_PER_WORK, waits=False)
