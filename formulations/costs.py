"""The objective, and the limits on time and storage, which every model of stages shares."""

from collections.abc import Mapping, Sequence

import pyomo.core as pyo

from remat_opt.formulations.context import Relation, ScheduleModel, Term
from remat_opt.formulations.outline import built_in_part

WHOLE = 1e3  # a limit's row is scaled so that the limit is this
_NEGLIGIBLE = 1e-7  # of a limit; less counts as zero, and the limit gets as much to spare


@built_in_part
def minimise_cost(m: ScheduleModel, compute_costs: Sequence[float] | None = None) -> None:
    """minimise  sum of c[v] R[t, v] + c_out[i] Mout[t, i] + c_in[i] Min[t, i]

    On channels a transfer takes no time of its own, and the stalls count instead.
    """
    scale = m.scale
    extra = _extra(m, compute_costs or scale.compute_costs, scale.page_out_costs, scale.page_in_costs)
    if m.problem.pays_for_stalls:
        extra += pyo.quicksum(m.stall.values())
    m.block.cost = pyo.Objective(expr=m.problem.base_cost / scale.cost + extra)
    m.cost = m.block.cost.expr if compute_costs is None else None


@built_in_part
def limit_slowdown(m: ScheduleModel) -> None:
    """the time of reruns and transfers <= (max_slowdown - 1) base time"""
    if m.problem.rules.max_slowdown is None:
        return
    spare = m.problem.time_cap - m.problem.graph.base_cost

    @m.constraint()
    def within_slowdown() -> Relation:
        times = (shares_of(spare, step_times.tolist()) for step_times in m.problem.times)
        return within_whole(_extra(m, *times))


@built_in_part
def limit_storage(m: ScheduleModel) -> None:
    """sum of size[i] Mout[t, i] <= the storage's capacity"""
    if m.problem.storage_capacity is None:
        return
    size = shares_of(m.problem.storage_capacity, m.problem.storage_sizes.tolist())

    @m.constraint()
    def within_storage() -> Relation:
        return within_whole(sum(size[i] * m.Mout[t, i] for t, i in m.Mout if size[i]))


def shares_of(limit: float, amounts: Sequence[float]) -> list[float]:
    """Amounts scaled to a limit. For the solver's sake, huge ones are clipped and tiny ones are zero."""
    return [
        2 * WHOLE if amount > 2 * limit else WHOLE * amount / limit if amount > _NEGLIGIBLE * limit else 0.0
        for amount in amounts
    ]


def within_whole(shares: Term) -> Relation:
    """A sum of `shares_of` a limit keeps that limit."""
    return shares <= WHOLE * (1 + _NEGLIGIBLE)


def _extra(
    m: ScheduleModel, compute: Sequence[float], page_out: Sequence[float], page_in: Sequence[float]
) -> Term:
    """The price of all but the first runs."""
    total = pyo.quicksum(
        prices[item] * binary
        for family, prices in ((m.R, compute), (m.Mout, page_out), (m.Min, page_in), (m.Back, page_in))
        for (_, item), binary in family.items()
        if prices[item]
    )
    return total - sum(compute) if m.counts_first_runs else total


def smallest_cover(sizes: Mapping[int, int], room: int) -> list[int]:
    """The fewest of these tensors that exceed `room` together, to the byte."""
    cover: list[int] = []
    for tensor in sorted(sizes, key=lambda tensor: -sizes[tensor]):
        if room < 0:
            break
        cover.append(tensor)
        room -= sizes[tensor]
    return cover
