"""Annealing in cycles, fed by and feeding the record of a solve."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np

from remat_opt.graph import Ints
from remat_opt.model.record import Record
from remat_opt.scheduling.runs import given_runs, runs_of, schedule_from_runs
from remat_opt.search.annealing import Annealer

MOVES_PER_WORK = 1_000_000
_BATCH = 20_000  # moves between looks at the clock
_COLD = 0.02  # temperatures are in units of a typical rerun's cost
_REHEATS = (0.05, 0.1, 0.2)
_SQUEEZING = 0.7  # the share of a cycle
_FIRST_CYCLE = 500  # moves for each operation
_PATIENCE = 20_000  # moves without a gain, for each pair of operations


class Search:
    """Each cycle cools from a start: a decoded solution, the best schedule, or the given order."""

    def __init__(
        self, record: Record, seed: int, stream: int = 0, seeds: "deque[Ints] | None" = None
    ) -> None:
        self.record, self.problem = record, record.problem
        self.moves = 0
        self.done = False
        self._seeds = deque() if seeds is None else seeds
        self._random = np.random.default_rng([seed, stream])
        self._stream = stream
        self._batches = self._cycles()
        self._last_gain = 0

    def run(self, moves: float = math.inf) -> None:
        """Carry on for some moves, or until the solve ends or the search has long found nothing."""
        goal = self.moves + moves
        while self.moves < goal and not self.done and not self.record.clock.expired:
            next(self._batches)
            self.done = self.moves - self._last_gain > _PATIENCE * self.problem.operation_count**2

    def _cycles(self) -> Iterator[None]:
        length = max(_FIRST_CYCLE * self.problem.operation_count, 5 * _BATCH)
        for cycle in count(self._stream):
            if self._seeds:
                yield from self._cool(self._seeds.pop(), _REHEATS[0], length // 2)
            best = self.record.best
            if best is None or (cycle % 2 == 0 and (self.problem.rules.reorder or cycle % 4 == 2)):
                yield from self._cool(given_runs(self.problem), _REHEATS[-1], 3 * length, squeeze=True)
            else:
                yield from self._cool(
                    runs_of(self.problem, best.schedule), self._random.choice(_REHEATS), length
                )
            length += length // 3

    def _cool(self, start: Ints, hot: float, length: int, squeeze: bool = False) -> Iterator[None]:
        """To `squeeze` is to let the budget bite slowly and evenly, which finds better orders."""
        record, clock = self.record, self.record.clock
        guide = start if record.best is None else runs_of(self.problem, record.best.schedule)
        annealer = Annealer(self.problem, start, guide, int(self._random.integers(2**63)))
        first_move, time_left = self.moves, clock.remaining
        offered, gentle = math.inf, self._random.uniform(0.3, 1)
        while True:
            # A cycle that the deadline would cut short cools faster instead.
            hurry = 1 - clock.remaining / time_left if 0 < time_left < math.inf else 0.0
            progress = max((self.moves - first_move) / length, hurry)
            if progress >= 1:
                break
            pressure = gentle * 80 ** (progress / _SQUEEZING) if squeeze and progress < _SQUEEZING else None
            annealer.walk(_BATCH, hot * (_COLD / hot) ** progress, pressure)
            self.moves += _BATCH
            if annealer.best is not None and annealer.best_cost < min(offered, record.cost) * (1 - 1e-9):
                offered, self._last_gain = annealer.best_cost, self.moves
                record.offer(schedule_from_runs(self.problem, annealer.best), "search")
            yield
        if record.best is None:  # its peak may be the lowest reached
            record.offer(schedule_from_runs(self.problem, annealer.runs), "search")
        yield


@contextmanager
def searching_beside(searches: list[Search], delay: float = 0.0) -> Iterator[None]:
    """Run each search in a thread of its own during the block, unless the block ends within `delay`."""
    failures: list[BaseException] = []
    over = threading.Event()

    def work(search: Search) -> None:
        try:
            if not over.wait(delay):
                search.run()
        except BaseException as error:  # such as one from the user's progress callback
            failures.append(error)
            search.record.clock.settle()

    threads = [threading.Thread(target=work, args=(search,), name="remat-opt-search") for search in searches]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for search, thread in zip(searches, threads, strict=True):
            search.record.clock.settle()
            thread.join(0.3)  # one that is still compiling ends by itself
    if failures:
        raise failures[0]
