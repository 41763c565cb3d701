"""Deciding, from a solution of the LP, which rows would raise its bound."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyomo.core as pyo

from remat_opt.core.problem import Problem
from remat_opt.core.tuning import (
    LEAST_LP_GAIN,
    LEAST_LP_ROUNDS,
    MOST_LP_ROUNDS,
    MOST_MOMENTS,
    MOST_ROUNDING_UNITS,
    MOST_ROWS_TO_BRANCH,
    MOST_SPAN_ENDS,
    MOST_TIGHTENED_OPERATIONS,
    NEW_LP_POINTS,
    NEW_SPANS,
    ROUNDING_UNITS_TRIED,
    SPAN_DEPTH,
)
from remat_opt.formulations.context import Hints, Pair
from remat_opt.formulations.merged.focus import Focus, Rounding, with_ancestors
from remat_opt.formulations.merged.fractions import Fractions
from remat_opt.formulations.merged.model import MergedModel
from remat_opt.formulations.merged.refinement import deepened, first_focus
from remat_opt.formulations.merged.strengthening import rounded_row

_SMALL = 1e-3  # as a fraction of a variable, or of the budget
_IDLE_DUAL = 1e-6  # of the base cost
_SMALL_COST = 2e-5  # of the base cost


def can_tighten(m: MergedModel) -> bool:
    is_too_large = m.problem.operation_count > MOST_TIGHTENED_OPERATIONS
    return not (m.focus.is_tightened or m.reorders or m.context.pages or m.repeats.operations or is_too_large)


def first_lp_focus(m: MergedModel, hints: Hints) -> Focus:
    """Begin again from the peak, and follow only the reruns of the best plan until others are chosen."""
    first = first_focus(m.problem)
    reruns = [] if hints.best is None else np.flatnonzero(hints.best._runs > 1).tolist()
    unfollowed = frozenset(range(m.problem.operation_count)) - with_ancestors(m.problem, reruns, 1)
    return replace(
        first, depth=m.focus.depth, unfollowed=unfollowed, lp_bounds=(), is_tightened=True, plain=m.focus
    )


def tightened_focus(m: MergedModel, hints: Hints) -> Focus:
    """With the rows that the LP's solution breaks, or with binaries again once they gain little."""
    bounds = (*(m.focus.lp_bounds or ()), pyo.value(m.block.cost) * m.scale.cost)
    focus = deepened(m, _with_broken_rows(m, hints.duals), m.R.chosen(above=_SMALL))
    still_open = (
        min(np.inf if hints.best is None else hints.best.cost, 2 * bounds[-1] - m.problem.base_cost)
        - bounds[-1]
    )
    has_stalled = (
        len(bounds) > LEAST_LP_ROUNDS and abs(bounds[-1] - max(bounds[:-2])) < LEAST_LP_GAIN * still_open
    )
    is_done = focus == m.focus or has_stalled or len(bounds) >= MOST_LP_ROUNDS
    if not is_done:
        return replace(focus, lp_bounds=bounds)
    # On a large model a solver never gets to branching. The bound is won, and the plain model finds plans.
    if m.block.nconstraints() > MOST_ROWS_TO_BRANCH and focus.plain is not None:
        return replace(focus.plain, is_tightened=True)
    return replace(m.focus, spans=_in_use(m, hints.duals), lp_bounds=None)


def _with_broken_rows(m: MergedModel, duals: Mapping[Any, float] | None) -> Focus:
    values = Fractions(m)
    spans = _useful_spans(m, duals)
    for span, operations in _broken_spans(values):
        spans[span] = spans.get(span, frozenset()) | operations
    new_points, roundings = [*_overflowing_moments(values)], {*_broken_roundings(values)}
    for point in new_points if roundings else ():  # it will break what its nearest neighbour does
        roundings.add(
            min(sorted(roundings), key=lambda known: abs(known.point - point))._replace(point=point)
        )
    return replace(
        m.focus,
        points=tuple(sorted({*m.points, *new_points})),
        spans=spans,
        bursts=m.focus.bursts.union(_overflowing_bursts(values)),
        roundings=m.focus.roundings | roundings,
    )


def _in_use(m: MergedModel, duals: Mapping[Any, float] | None) -> dict[Pair, frozenset[int]]:
    """The spans that bear on the bound, each with only the operations that do."""
    if duals is None:
        return dict(m.focus.spans)
    least, used = _IDLE_DUAL * m.problem.base_cost / m.scale.cost, dict[Pair, set[int]]()
    for rows in (m.block.rerun_in_span, m.block.input_in_span):
        for (p, q, *_, v), row in rows.items():
            if abs(duals.get(row, 0)) > least:
                used.setdefault((p, q), set()).add(v)
    return {span: frozenset(operations) for span, operations in used.items()}


def _useful_spans(m: MergedModel, duals: Mapping[Any, float] | None) -> dict[Pair, frozenset[int]]:
    """Those that have borne on the bound in this round or the last, and the new ones."""
    active = _in_use(m, duals).keys()
    useful = {span: its for span, its in m.focus.spans.items() if span in active or span not in m.idle_spans}
    m.idle_spans = useful.keys() - active
    return useful


def _overflowing_moments(values: Fractions) -> Iterator[int]:
    """The worst, and none near another in the same stage."""
    m, moments = values.m, _moments_to_try(values.problem)
    room = np.minimum(m.problem.capacities[0][moments] / m.scale.size, m.budget)
    excess = np.where(np.isin(moments, m.points), 0, values.ram_at(moments) - room)
    stage = np.searchsorted(m.points, moments)
    for _ in range(max(NEW_LP_POINTS, len(m.points) // 4)):
        worst = int(excess.argmax())
        if excess[worst] <= _SMALL * m.budget:
            return
        yield int(moments[worst])
        same = np.flatnonzero(stage == stage[worst])
        excess[same[abs(same - worst) <= max(6, len(same) // 4)]] = 0


def _moments_to_try(problem: Problem) -> np.ndarray:
    footprints = problem.indexed.footprints
    parts = np.array_split(np.arange(len(footprints)), min(len(footprints), MOST_MOMENTS))
    return np.array([part[footprints[part].argmax()] for part in parts])


def _broken_spans(values: Fractions) -> Iterator[tuple[Pair, frozenset[int]]]:
    """Those in which most reruns go unpaid, each with the operations to follow."""
    m = values.m
    ends = np.unique(np.linspace(0, len(m.points), MOST_SPAN_ENDS).round().astype(int))
    firsts, lasts = (ends[index] for index in np.triu_indices(len(ends), 1))
    firsts, lasts = firsts[lasts > firsts + 1], lasts[lasts > firsts + 1]
    operations, needed, lacking = values.demand_in(firsts, lasts)
    for _ in range(NEW_SPANS if len(firsts) else 0):
        worst = int(lacking.sum(axis=0).argmax())
        if lacking[:, worst].sum() * m.scale.cost <= _SMALL_COST * m.problem.base_cost:
            return
        first, last = firsts[worst], lasts[worst]
        followed = with_ancestors(m.problem, operations[needed[:, worst] > _SMALL].tolist(), SPAN_DEPTH)
        yield (int(values.ends[first]), int(values.ends[last])), followed
        # A span that overlaps this one is partly mended by it.
        shared = np.maximum(np.minimum(lasts, last) - np.maximum(firsts, first), 0)
        overlap = shared / (np.maximum(lasts, last) - np.minimum(firsts, first))
        lacking = np.maximum(lacking - lacking[:, [worst]] * overlap, 0)


def _overflowing_bursts(values: Fractions) -> Iterator[Pair]:
    m, problem = values.m, values.problem
    producer, footprints = problem.arrays.producer, problem.indexed.footprints / m.scale.size
    for stage, (p, q) in enumerate(m.following.items()):
        rerun = values.rerun[:, stage]
        held = np.maximum(values.resident[:, stage + 1] - rerun[producer], 0) * (producer <= p) * m.size
        excess = held.sum() + footprints * rerun - (1 + _SMALL) * m.budget
        for v in np.flatnonzero(excess > 0).tolist():
            if excess[v] > held[[*m.inputs[v], *m.results[v]]].sum():
                yield q, v


def _broken_roundings(values: Fractions) -> Iterator[Rounding]:
    """For each point the most broken one, in units of a large tensor that is resident there."""
    m = values.m
    for stage, p in enumerate(m.points):
        tensors = np.array([i for i in m.scopes[p].tensors if m.is_open(p, i)], np.int64)
        kept, size, room = values.resident[tensors, stage], m.problem.arrays.size[tensors], m.room_at(p)
        is_large = size > room // MOST_ROUNDING_UNITS
        units = np.unique(size[(kept > _SMALL) & is_large])[-ROUNDING_UNITS_TRIED:]
        excess = {}
        for unit in units.tolist():
            for is_likely in (kept > 1, (kept > 0.5) & (size < unit), kept > 1 - _SMALL):
                weights, limit = rounded_row(size, is_likely, room, unit)
                rounding = Rounding(p, unit, tuple(tensors[is_likely].tolist()))
                excess[rounding] = (weights @ kept - limit) / np.sqrt(weights @ weights + 1e-9)
        if excess and excess[worst := max(excess, key=excess.__getitem__)] > _SMALL:
            yield worst
