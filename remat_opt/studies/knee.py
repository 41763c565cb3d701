"""Where a trade-off between memory and cost bends."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

_Plan = TypeVar("_Plan")


def knee_of(front: Sequence[_Plan], point: Callable[[_Plan], tuple[float, float]]) -> _Plan | None:
    """Of plans by rising peak and falling cost, with both scaled to [0, 1], the one nearest the origin."""
    if len(front) < 2:
        return front[0] if front else None
    (least_peak, most_cost), (most_peak, least_cost) = point(front[0]), point(front[-1])

    def distance(plan: _Plan) -> float:
        peak, cost = point(plan)
        return math.hypot(
            (peak - least_peak) / (most_peak - least_peak), (cost - least_cost) / (most_cost - least_cost)
        )

    return min(front, key=distance)
