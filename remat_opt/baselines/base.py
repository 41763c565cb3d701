"""What a baseline is, and how one searches its knob."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem
from remat_opt.encodings.runs import schedule_from_runs
from remat_opt.engine.method import Method
from remat_opt.engine.session import Session
from remat_opt.simulator import Replay, replay

_SETTINGS_PER_PASS = 40


class Attempt(Protocol):
    """Replays a sequence of runs. If it is the best so far, `facts` go into the result's stats."""

    def __call__(self, runs: Ints, **facts: Any) -> Replay: ...


class Baseline(Method):
    """A frozen dataclass of options that proposes schedules."""

    needs_backward_pass: ClassVar[bool] = True

    @abstractmethod
    def propose(self, problem: Problem, attempt: Attempt) -> None: ...

    def run(self, session: Session) -> None:
        problem, incumbent = session.problem, session.incumbent

        def attempt(runs: Ints, **facts: Any) -> Replay:
            judged = replay(problem, schedule_from_runs(problem, runs))
            session.enter(judged, self.name)
            if judged is (incumbent.best or incumbent.lowest):
                session.stats.update(facts)
            check_time()
            return judged

        self.propose(problem, attempt)
        has_backward_pass = any(node.backward for node in problem.graph.operations)
        if incumbent.best is None and self.needs_backward_pass and not has_backward_pass:
            session.notes.append(
                f"{self.name!r} recomputes for the backward pass, and no node is marked backward."
            )


def search_knob(settings: Sequence[int], attempt: Callable[[int], Replay]) -> None:
    """Try sorted settings: evenly across them, and then ever closer round the best one."""
    ranks: dict[int, tuple[bool, int, float]] = {}
    low, high = 0, len(settings) - 1
    while True:
        for index in np.unique(np.linspace(low, high, _SETTINGS_PER_PASS).round().astype(int)).tolist():
            if index not in ranks:
                ranks[index] = attempt(settings[index])._rank
        if high - low < _SETTINGS_PER_PASS:
            return
        best, reach = min(ranks, key=ranks.__getitem__), (high - low) // _SETTINGS_PER_PASS * 3 + 3
        low, high = max(best - reach, 0), min(best + reach, len(settings) - 1)


def size_settings(sizes: Sequence[int]) -> list[int]:
    """Settings for a knob in bytes, from nothing to all of `sizes`, denser where they are small."""
    total, least = sum(sizes), min((size for size in sizes if size), default=1)
    spread = np.geomspace(max(least, total / 5000), max(total, 1), 600)
    return sorted({0, total, *spread.astype(np.int64).tolist()})
