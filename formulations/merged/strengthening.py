"""Rows that every whole solution keeps already, and that cut off fractional ones.

Stage by stage, a tenth of a checkpoint can serve a tenth of a rerun ten times over. So a span of stages, from
point p up to point q, is also written as one stage, in which V[p, q, v] says that v is rerun at least once.
"""

from bisect import bisect_left

import numpy as np
import pyomo.core as pyo

from remat_opt.core.graph import Bools, Floats, Ints
from remat_opt.formulations.context import Relation, Term
from remat_opt.formulations.merged.model import MergedModel


def write_spans(m: MergedModel) -> None:
    """V[p, q, v] <= the sum of R[., v] from p up to q, and a stage's rows with V for R."""
    R, S, V, maker, points = m.R, m.S, m.V, m.maker, m.points
    graph, count = m.problem.arrays, m.problem.operation_count
    reads = {}
    for p, q in m.focus.spans:
        start, stop = graph.input_start[np.minimum([p + 1, q + 1], count)]
        reads[p, q] = {*graph.inputs[start:stop].tolist(), *(m.inputs[count] if q >= count else ())}

    def reruns(p: int, q: int, v: int) -> Term:
        return pyo.quicksum(R[r, v] for r in points[bisect_left(points, p) : bisect_left(points, q)])

    shorter: dict[tuple[int, int], int] = {}

    @m.constraint(V)
    def rerun_in_span(p: int, q: int, v: int) -> Relation:
        r, shorter[p, v] = shorter.get((p, v), p), q
        return V[p, q, v] <= V[p, r, v] + reruns(r, q, v)

    def is_wanted(p: int, q: int, i: int) -> bool:
        return m.is_open(p, i) and (i in reads[p, q] or (q, i) in S)

    @m.constraint((p, q, i) for p, q, v in V for i in m.results[v] if is_wanted(p, q, i))
    def supplied_in_span(p: int, q: int, i: int) -> Relation:
        return S[p, i] + V[p, q, maker[i]] >= (1 if i in reads[p, q] else S[q, i])

    @m.constraint(
        (p, q, i, v) for p, q, v in V for i in m.inputs[v] if m.is_open(p, i) and i not in reads[p, q]
    )
    def input_in_span(p: int, q: int, i: int, v: int) -> Relation:
        remade = V[p, q, maker[i]] if (p, q, maker[i]) in V else reruns(p, q, maker[i])
        return V[p, q, v] <= S[p, i] + remade


def write_roundings(m: MergedModel) -> None:
    """Room for two and a half large tensors is room for two."""

    roundings = sorted(m.focus.roundings)

    @m.constraint(range(len(roundings)))
    def fits_in_whole_units(number: int) -> Relation:
        p, unit, likely = roundings[number]
        tensors = [i for i in m.scopes[p].tensors if m.is_open(p, i)]
        weights, limit = rounded_row(
            m.problem.arrays.size[tensors], np.isin(tensors, likely), m.room_at(p), unit
        )
        terms = zip(weights.tolist(), tensors, strict=True)
        return pyo.quicksum(weight * m.S[p, i] for weight, i in terms if weight > 1e-6) <= limit + 1e-6


def rounded_row(sizes: Ints, is_likely: Bools, room: int, unit: int) -> tuple[Floats, float]:
    """The mixed-integer rounding of "these sizes fit in the room", with 1 - S in place of a likely S."""
    signed = np.where(is_likely, -sizes, sizes)
    limit, spare = divmod(room - int(sizes[is_likely].sum()), unit)
    weights = np.abs(signed // unit + np.maximum(signed % unit - spare, 0) / (unit - spare))
    return weights, limit + float(weights[is_likely].sum())
