"""Dijkstra's algorithm for a cheapest path that must also be quick enough.

A state may be reached cheaply but late, or dearly but early. So it keeps a label for each way there that
no other beats in both its cost and all of its clocks. With no clocks, that is the plain algorithm.
"""

import heapq
import math
from collections.abc import Iterator
from itertools import count
from operator import le
from typing import Any, NamedTuple, Protocol

from remat_opt._support.clock import check_time

# Bit sets of the operations run, the tensors resident and the tensors stored; and what is left of each cap.
State = tuple[int, int, int, tuple[float, ...]]


class Label(NamedTuple):
    cost: float
    clocks: tuple[float, ...]
    state: State
    move: Any = None  # that led here from `previous`
    previous: "Label | None" = None


class Space(Protocol):
    @property
    def start(self) -> Label: ...

    def is_final(self, state: State) -> bool: ...

    def leaving(self, label: Label) -> Iterator[Label]: ...


def cheapest_path(space: Space, cutoff: float, max_labels: int) -> tuple[float, list[Any] | None]:
    """A cost that no path is below, and the moves of one that reaches it unless a limit came first."""
    start, arrival, held = space.start, count(), 1
    fronts = {start.state: [start]}
    queue = [(start.cost, 0, next(arrival), start)]
    while queue:
        label = heapq.heappop(queue)[-1]
        if not any(label is other for other in fronts[label.state]):
            continue
        if label.cost >= cutoff or held > max_labels:
            return min(label.cost, cutoff), None
        if space.is_final(label.state):
            return label.cost, _moves_to(label)
        check_time()
        for new in space.leaving(label):
            front = fronts.get(new.state, ())
            if not any(_beats(other, new) for other in front):
                fronts[new.state] = [*(other for other in front if not _beats(new, other)), new]
                held += len(fronts[new.state]) - len(front)
                # Of equal costs, the path that has run most operations goes first.
                heapq.heappush(queue, (new.cost, -new.state[0].bit_count(), next(arrival), new))
    return math.inf, None


def _beats(one: Label, other: Label) -> bool:
    return one.cost <= other.cost and all(map(le, one.clocks, other.clocks))


def _moves_to(label: Label) -> list[Any]:
    moves = []
    while label.previous is not None:
        moves.append(label.move)
        label = label.previous
    return moves[::-1]
