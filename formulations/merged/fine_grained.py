"""Solving LPs first where many stored tensors are paged.

Each is then a small part of the budget, so the LP's bound is close to the MILP's, and its solution is nearly
whole. Branching among so many tensors that are alike takes far longer, and gains little.
"""

from bisect import bisect_right
from dataclasses import replace

import pyomo.core as pyo

from remat_opt.core.tuning import FINE_GRAINED_FROM, LEAST_FINE_GRAINED_GAIN
from remat_opt.formulations.merged.focus import Focus
from remat_opt.formulations.merged.model import MergedModel

_TIE_BREAK = 1e-3  # of the base cost


def starts_linear(m: MergedModel) -> bool:
    """Not in a subclass's model, where any change is taken for the subclass's own."""
    is_many = m.start is not None and m.problem.indexed.stored_count >= FINE_GRAINED_FROM
    return is_many and not m.context._tracks_changes


def prefer_short_waits(m: MergedModel) -> None:
    """Of solutions that cost about the same, choose one whose tensors wait least around their points.

    It overflows least between the points. The term is never positive, so the bound stays true.
    """
    indexed, count = m.problem.indexed, m.problem.operation_count
    weight = _TIE_BREAK * m.problem.base_cost / m.scale.cost / (m.budget * len(m.points) or 1)

    def wait(p: int, i: int) -> float:
        """From its last use before p to its next, as a share of the step."""
        readers = indexed.readers_of[i]
        later = bisect_right(readers, p)
        since = max(readers[later - 1] if later else m.maker[i], m.points[0])
        return ((readers[later] if later < len(readers) else count) - since) / count

    waiting = pyo.quicksum(m.size[i] * wait(p, i) * x for (p, i), x in m.S.items() if not x.fixed)
    m.block.cost.set_value(m.cost + weight * (waiting - m.budget * len(m.points)))


def after_linear_round(m: MergedModel, refined: Focus) -> Focus:
    """The refined focus, with binaries again once the LPs gain little."""
    refined = replace(refined, covers=m.focus.covers)  # rounding broke those, and not the LP
    bounds = (*(m.focus.lp_bounds or ()), pyo.value(m.cost) * m.scale.cost)
    best = m.context._hints.best
    still_open = bounds[-1] if best is None else best.cost - bounds[-1]
    has_stalled = len(bounds) > 1 and bounds[-1] - bounds[-2] < LEAST_FINE_GRAINED_GAIN * still_open
    if has_stalled or refined == m.focus:
        return replace(m.focus, lp_bounds=None)
    return replace(refined, lp_bounds=bounds)
