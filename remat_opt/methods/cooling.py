"""Annealing in cycles, which starts from a session's best plan and offers it better ones."""

import math
import time
from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np

from remat_opt.core.graph import Ints
from remat_opt.core.tuning import (
    COLD,
    FIRST_CYCLE,
    LONGEST_CYCLE,
    NESTED_SHARE,
    PATIENCE,
    REHEATS,
    SQUEEZING_SHARE,
)
from remat_opt.encodings.runs import given_runs, runs_of, schedule_from_runs
from remat_opt.engine.session import Session
from remat_opt.heuristics.annealing.annealer import Annealer

BATCH = 20_000  # moves between looks at the clock
_INTERPRETED_BATCH, _MOST_INTERPRETED = 1000, 2000  # moves; operations
_POLL_SECONDS = 0.05
_LATE = "The search started late, since its kernel was being compiled; later solves find it cached."


class Search:
    """Each cycle cools from a start: a decoded solution, the best plan, the first one, or the given order."""

    def __init__(
        self,
        session: Session,
        stream: int = 0,
        starts: deque[Ints] | None = None,
        ends: list[tuple[float, Ints]] | None = None,
        *,
        is_alone: bool = False,
    ) -> None:
        """Searches of different `stream` draw different moves. Another thread may add to `starts`, and take
        from `ends` each cycle's best plan with its cost.

        Until its kernel is compiled it waits, unless it `is_alone` and can take the GIL to run interpreted.
        """
        self.session, self.problem = session, session.problem
        self.moves = 0
        self.done = False
        self._starts = deque() if starts is None else starts
        self._ends = ends
        self._random = np.random.default_rng([session.settings.seed or 0, stream])
        self._stream = stream
        self._batches = self._cycles()
        self._last_gain = 0
        # A small graph gains more from many short cycles than from one long one.
        self._batch = min(BATCH, 2 * FIRST_CYCLE * self.problem.operation_count)
        self._is_compiling = False
        self._is_timed = session.settings.work_limit is None
        self._interprets = is_alone and self._is_timed and self.problem.operation_count < _MOST_INTERPRETED

    def run(self, moves: float = math.inf, *, waits: bool = True) -> None:
        """Carry on for some moves, or until the solve ends or the search has long found nothing.

        Unless it `waits`, it returns at once while its kernel is being compiled.
        """
        goal = self.moves + moves
        while self.moves < goal and not self.done and not self.session.clock.expired:
            next(self._batches)
            if self._is_compiling:
                if self._is_timed and _LATE not in self.session.notes:
                    self.session.notes.append(_LATE)
                if not waits:
                    return
                time.sleep(_POLL_SECONDS)
            self.done = self.moves - self._last_gain > self._patience

    @property
    def _patience(self) -> float:
        return PATIENCE * self.problem.operation_count**2

    def _cycles(self) -> Iterator[None]:
        length = max(FIRST_CYCLE * self.problem.operation_count, 5 * self._batch)
        longest, reorders = LONGEST_CYCLE * self.problem.operation_count, self.problem.rules.reorder
        first_plan: Ints | None = None
        for cycle in count(self._stream):
            if self._starts:
                yield from self._cool(self._starts.pop(), REHEATS[self._nests], length // (2 - self._nests))
            has_plan = self.session.incumbent.best is not None
            if has_plan and first_plan is None:
                first_plan = self._best_runs()
            if not has_plan or (cycle % 2 == 0 and (reorders or cycle % 4 == 2)):
                yield from self._cool(given_runs(self.problem), REHEATS[-1], 3 * length, squeeze=True)
            elif cycle % 4 == 0 and length > longest // 4 and first_plan is not None:
                yield from self._cool(first_plan, REHEATS[1], length)  # another walk finds other checkpoints
            else:
                hot = self._random.choice(REHEATS) * (1 + self._nests)
                yield from self._cool(self._best_runs(), hot, length)
            length += length // 3 if reorders or length < longest else 0

    @property
    def _nests(self) -> bool:
        best = self.session.incumbent.best
        if best is None:
            return not self.problem.rules.reorder
        return bool(np.count_nonzero(best._runs > 2) > NESTED_SHARE * np.count_nonzero(best._runs > 1))

    def _best_runs(self) -> Ints:
        best = self.session.incumbent.best
        assert best is not None
        return runs_of(self.problem, best.schedule)

    def _cool(self, start: Ints, hot: float, length: int, squeeze: bool = False) -> Iterator[None]:
        """To `squeeze` is to raise the penalty on overflow slowly, alike everywhere. It suits reordering."""
        session, incumbent, clock = self.session, self.session.incumbent, self.session.clock
        guide = start if incumbent.best is None else runs_of(self.problem, incumbent.best.schedule)
        annealer = Annealer(
            self.problem, start, guide, int(self._random.integers(2**63)), long_bursts=self._nests
        )
        while not (annealer.is_compiled or self._interprets):
            self._is_compiling = True
            yield
        self._is_compiling = False
        first_move, time_left = self.moves, clock.remaining
        offered, gentle = math.inf, self._random.uniform(0.3, 1)
        while True:
            # A cycle that the deadline would cut short cools faster instead.
            hurry = 1 - clock.remaining / time_left if 0 < time_left < math.inf else 0.0
            progress = max((self.moves - first_move) / length, hurry)
            if progress >= 1:
                break
            pressure = (
                gentle * 80 ** (progress / SQUEEZING_SHARE)
                if squeeze and progress < SQUEEZING_SHARE
                else None
            )
            batch = _INTERPRETED_BATCH if self._interprets and not annealer.is_compiled else self._batch
            annealer.walk(batch, hot * (COLD / hot) ** progress, pressure)
            self.moves += batch
            if annealer.is_stuck and incumbent.best is not None:
                annealer.go_back_to(self._best_runs() if annealer.best is None else annealer.best)
            if annealer.best is not None and annealer.best_cost < min(offered, incumbent.cost) * (1 - 1e-9):
                offered, self._last_gain = annealer.best_cost, self.moves
                session.offer(schedule_from_runs(self.problem, annealer.best), "search")
            yield
        if self._ends is not None and annealer.best is not None:
            self._ends.append((annealer.best_cost, annealer.best))
        if incumbent.best is None:  # its peak may be the lowest reached
            session.offer(schedule_from_runs(self.problem, annealer.runs), "search")
        yield
