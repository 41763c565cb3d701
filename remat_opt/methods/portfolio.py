"""The default: a relaxation and the heuristics together, until the gap closes or the limit is reached.

The relaxation's decoded solutions seed the search, and the best schedule is its warm start.
"""

import math
import time

from remat_opt.methods.assistance import offer_greedy, settle_exhaustively
from remat_opt.methods.cooling import MOVES_PER_WORK, Search
from remat_opt.methods.rounds import Rounds

_HEAD_START_SECONDS = 0.3  # most solves end within it, and never load the search
_HEAD_START_WORK = 0.3
_ROUNDS_BEFORE_EXHAUSTIVE = 12


def run_portfolio(rounds: Rounds) -> None:
    session = rounds.session
    if rounds.assistance.greedy:
        offer_greedy(session, None, "greedy")
    search = Search(session, starts=rounds.overflowing)
    only_recomputes = session.target.reruns and not session.target.paging  # as the search does
    if not (rounds.assistance.annealing and only_recomputes):
        _refine(rounds, None)
    elif session.settings.cores == 1:
        _refine(rounds, search)
        search.run(_work_left(rounds, search) * MOVES_PER_WORK)
    else:
        with session.running_beside([search.run], delay=_HEAD_START_SECONDS):
            _refine(rounds, None)
            Search(session, stream=1).run()


def _refine(rounds: Rounds, taking_turns: Search | None) -> None:
    """Run rounds for as long as they can help."""
    session = rounds.session
    may_exhaust = len(session.problem.graph) <= rounds.assistance.exhaustive_tensors
    while not session.clock.expired and not rounds.done and _work_left(rounds, taking_turns) > 0:
        started = time.monotonic()
        rounds.advance()
        is_stuck = rounds.done or rounds.count >= _ROUNDS_BEFORE_EXHAUSTIVE
        if may_exhaust and is_stuck and not session.clock.expired:
            may_exhaust = False
            settle_exhaustively(session)
        if taking_turns is not None and rounds.work > _HEAD_START_WORK:
            if session.settings.work_limit is None:
                share = time.monotonic() - started
            else:
                share = rounds.work - taking_turns.moves / MOVES_PER_WORK
            taking_turns.run(min(share, _work_left(rounds, taking_turns)) * MOVES_PER_WORK)


def _work_left(rounds: Rounds, search: Search | None) -> float:
    limit = rounds.session.settings.work_limit
    if limit is None:
        return math.inf
    return limit - rounds.work - (search.moves / MOVES_PER_WORK if search else 0)
