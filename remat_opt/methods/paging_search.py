"""The search for a session that pages."""

import math
from collections.abc import Iterator

from remat_opt.core.graph import Ints
from remat_opt.core.tuning import (
    FIRST_PAGING_CYCLE,
    LONGEST_PAGING_CYCLE,
    PAGING_COLD,
    PAGING_PATIENCE,
    PAGING_REHEATS,
    RUNS_PER_MOVE,
)
from remat_opt.encodings.runs import given_runs, runs_of, schedule_from_runs
from remat_opt.heuristics.exchange import Exchanger
from remat_opt.methods.cooling import BATCH, Search


class PagingSearch(Search):
    """Each cycle cools from a decoded solution, or from the best plan."""

    @property
    def _patience(self) -> float:
        return PAGING_PATIENCE * self.problem.operation_count * self._effort

    @property
    def _effort(self) -> int:
        """Of one exchange, in moves."""
        return 1 + self.problem.operation_count // RUNS_PER_MOVE

    def _cycles(self) -> Iterator[None]:
        length, incumbent = FIRST_PAGING_CYCLE, self.session.incumbent
        while True:
            known = incumbent.best or incumbent.lowest
            start = given_runs(self.problem) if known is None else runs_of(self.problem, known.schedule)
            start = self._starts.pop() if self._starts else start
            yield from self._exchange(
                start, self._random.choice(PAGING_REHEATS), length * self.problem.operation_count
            )
            length = min(length + length // 2, LONGEST_PAGING_CYCLE)

    def _exchange(self, start: Ints, hot: float, length: int) -> Iterator[None]:
        session, incumbent, clock = self.session, self.session.incumbent, self.session.clock
        exchanger = Exchanger(self.problem, start, int(self._random.integers(2**63)), session.target.reruns)
        while not (exchanger.is_compiled or self._interprets):
            self._is_compiling = True
            yield
        self._is_compiling = False
        done, time_left, offered = 0, clock.remaining, math.inf
        while True:
            hurry = 1 - clock.remaining / time_left if 0 < time_left < math.inf else 0.0
            if (progress := max(done / length, hurry)) >= 1:
                break
            batch = max(1, min(BATCH // self._effort // (1 if exchanger.is_compiled else 100), length // 10))
            exchanger.walk(batch, hot * (PAGING_COLD / hot) ** progress)
            done, self.moves = done + batch, self.moves + batch * self._effort
            if exchanger.best is not None and exchanger.best_cost < min(offered, incumbent.cost) * (1 - 1e-9):
                offered, self._last_gain = exchanger.best_cost, self.moves
                session.offer(schedule_from_runs(self.problem, exchanger.best), "search")
            yield
        if incumbent.best is None:  # its peak may be the lowest reached
            session.offer(schedule_from_runs(self.problem, exchanger.runs), "search")
        yield
