"""The default: a relaxation and the search together, until the gap closes or the limit is reached.

The relaxation's decoded solutions seed the search, and the best schedule is its warm start.
"""

import math
import time

from remat_opt.model.heuristics import settle_exhaustively
from remat_opt.model.rounds import Rounds
from remat_opt.model.searching import MOVES_PER_WORK, Search, searching_beside

_HEAD_START_SECONDS = 0.3  # most solves end within it, and never load the search
_HEAD_START_WORK = 0.3
_EXHAUSTIVE_TENSORS = 40
_ROUNDS_BEFORE_EXHAUSTIVE = 12


def solve_anytime(rounds: Rounds) -> None:
    record, settings = rounds.record, rounds.settings
    seed = settings.seed or 0
    search = Search(record, seed, seeds=rounds.seeds)
    if rounds.formulation.pages or not rounds.formulation.recomputes:  # the search only recomputes
        _refine(rounds, None)
    elif settings.cores == 1:
        if _refine(rounds, search):
            search.run(_work_left(rounds, search) * MOVES_PER_WORK)
    else:
        with searching_beside([search], delay=_HEAD_START_SECONDS):
            if _refine(rounds, None):
                Search(record, seed, stream=1).run()


def _refine(rounds: Rounds, taking_turns: Search | None) -> bool:
    """Run rounds for as long as they can help. Returns whether a search may still find more."""
    record = rounds.record
    may_exhaust = len(rounds.problem.graph) <= _EXHAUSTIVE_TENSORS
    while not record.clock.expired and not rounds.done and _work_left(rounds, taking_turns) > 0:
        started = time.monotonic()
        rounds.advance()
        if (
            may_exhaust
            and not record.clock.expired
            and (rounds.done or rounds.count >= _ROUNDS_BEFORE_EXHAUSTIVE)
        ):
            may_exhaust = False
            if settle_exhaustively(record, **rounds.allowed):
                return False
        if taking_turns is not None and rounds.work > _HEAD_START_WORK:
            repeatable = rounds.settings.work_limit is not None
            share = (
                rounds.work - taking_turns.moves / MOVES_PER_WORK
                if repeatable
                else time.monotonic() - started
            )
            taking_turns.run(min(share, _work_left(rounds, taking_turns)) * MOVES_PER_WORK)
    return not record.clock.expired


def _work_left(rounds: Rounds, search: Search | None) -> float:
    if rounds.settings.work_limit is None:
        return math.inf
    return rounds.settings.work_limit - rounds.work - (search.moves / MOVES_PER_WORK if search else 0)
