"""What a baseline is, and how one searches its knob."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from remat_opt.graph import Ints
from remat_opt.problem import Problem
from remat_opt.simulator import Replay

_SETTINGS_PER_PASS = 40


class Attempt(Protocol):
    """Replays a sequence of runs. If it is the best so far, `facts` go into the result's stats."""

    def __call__(self, runs: Ints, **facts: Any) -> Replay: ...


class Baseline(ABC):
    """A frozen dataclass of options that proposes schedules."""

    reorders: ClassVar[bool] = False
    needs_backward_pass: ClassVar[bool] = True

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def propose(self, problem: Problem, attempt: Attempt) -> None: ...


def search_knob(settings: Sequence[int], attempt: Callable[[int], Replay]) -> None:
    """Try sorted settings: evenly across them, and then ever closer round the best one."""
    ranks: dict[int, tuple[bool, float]] = {}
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
