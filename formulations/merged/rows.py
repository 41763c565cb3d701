"""The constraints of the adaptive models. p is a point and q the next, i a tensor, and v an operation.

Every valid schedule in the given order satisfies them all, so the model's bound is a proof. Without
paging, Min and Mout are zero, and so are W in the given order and Back without channels.
"""

import pyomo.core as pyo

from remat_opt.formulations import costs
from remat_opt.formulations.context import Relation
from remat_opt.formulations.merged import channels, strengthening
from remat_opt.formulations.merged.model import MergedModel


def write_model(m: MergedModel) -> None:
    """Every constraint, and the objective."""
    supply_first_runs(m)
    write_stages(m)
    if m.focus.is_tightened:
        strengthening.write_spans(m)
        strengthening.write_roundings(m)


def write_stages(m: MergedModel) -> None:
    """All that holds in any order."""
    pin_operands(m)
    page_in_from_storage(m)
    costs.limit_storage(m)
    fit_at_points(m)
    require_inputs(m)
    carry_over(m)
    end_as_at_start(m)
    write_before_leaving(m)
    fit_in_bursts(m)
    if m.is_timed:
        channels.write_channels(m)
    costs.limit_slowdown(m)
    costs.minimise_cost(m)


def pin_operands(m: MergedModel) -> None:
    """S[p, i] = 1 for the inputs and results of operation p."""
    for p, scope in m.scopes.items():
        for i in scope.pinned:
            m.S[p, i].fix(m.copies(i))


def fit_at_points(m: MergedModel) -> None:
    """sum of size[i] S[p, i] + workspace[p] <= the budget, and of a cover not all are resident."""
    S, covers = m.S, sorted(m.focus.covers)

    @m.constraint(m.points)
    def fits(p: int) -> Relation:
        return m.ram_at(p) <= m.budget

    @m.constraint(range(len(covers)))
    def fits_to_the_byte(number: int) -> Relation:
        p, cover = covers[number]
        return sum(S[p, i] for i in cover) <= len(cover) - 1


def supply_first_runs(m: MergedModel) -> None:
    """S[p, i] + R[p, maker(i)] + Min[p, i] >= 1 if a first run between p and q reads i."""
    R, S, Min, maker = m.R, m.S, m.Min, m.maker

    def read_in(p: int) -> list[int]:
        q = m.following.get(p, m.problem.operation_count + 1)
        return sorted({i for v in range(p + 1, q) for i in m.inputs[v]})

    @m.constraint((p, i) for p in m.points for i in read_in(p) if m.is_open(p, i))
    def first_run_supplied(p: int, i: int) -> Relation:
        return S[p, i] + R[p, maker[i]] + Min[p, i] >= m.copies(i)


def require_inputs(m: MergedModel) -> None:
    """R[p, v] <= S[p, i] + R[p, maker(i)] + Min[p, i] + W[p, maker(i)] for each input i of v."""
    R, S, Min, W, maker = m.R, m.S, m.Min, m.W, m.maker

    @m.constraint((p, i, v) for p, v in R for i in m.inputs_in_model(v) if m.is_open(p, i))
    def input_available(p: int, i: int, v: int) -> Relation:
        return R[p, v] <= S[p, i] + R[p, maker[i]] + Min[p, i] + W[p, maker[i]]


def carry_over(m: MergedModel) -> None:
    """S[q, i] <= S[p, i] + R[p, maker(i)] + Min[p, i] + W[p, maker(i)]."""
    R, S, Min, W, maker = m.R, m.S, m.Min, m.W, m.maker

    @m.constraint((p, q, i) for p, q in m.following.items() for i in m.scopes[q].tensors if m.is_open(p, i))
    def carried_over(p: int, q: int, i: int) -> Relation:
        return S[q, i] <= S[p, i] + R[p, maker[i]] + Min[p, i] + W[p, maker[i]]


def end_as_at_start(m: MergedModel) -> None:
    """S[start, i] <= S[p, last(i)] + Min[p, last(i)] for each stored tensor i, at the last point p."""
    if m.start is None:
        return
    start, p, last = m.start, m.points[-1], m.problem.indexed.last_version
    is_end = p == m.problem.operation_count

    @m.constraint(i for i in m.scopes[start].tensors if m.is_open(p, last[i]))
    def stays_for_next_step(i: int) -> Relation:
        return m.S[start, i] <= m.S[p, last[i]] + (0 if is_end else m.Min[p, last[i]])


def write_before_leaving(m: MergedModel) -> None:
    """S[p, i] + sum over q >= p of R[q, maker(i)] + Mout[maker(i), i] >= 1 if i is needed after p.

    Only the LP needs it: there, two halves of a page-in would share half a page-out. On channels A says it.
    """
    if m.start is None or m.is_timed:
        return
    last_read, indexed = m.problem.arrays.last_read, m.problem.indexed
    waiting = ((p, i) for p, i in m.S if last_read[i] > p and indexed.written_for(i) is not None)

    @m.constraint((p, i) for p, i in waiting if m.is_open(p, i))
    def written_unless_remade(p: int, i: int) -> Relation:
        return m.S[p, i] + sum(m.R[q, m.maker[i]] for q in m.points if q >= p) + m.may_come_back(i) >= 1


def page_in_from_storage(m: MergedModel) -> None:
    """Min[p, i] <= Mout[maker(i), i]. For a stored tensor that is its last version's, or 1 if it has none."""

    @m.constraint((p, i) for p, i in m.Min if m.problem.indexed.written_for(i) is not None)
    def paged_in_from_storage(p: int, i: int) -> Relation:
        return m.Min[p, i] <= m.may_come_back(i)


def fit_in_bursts(m: MergedModel) -> None:
    """While v is rerun, it fits beside the tensors that are held through its stage.

    H[p, i] >= S[q, i] - R[p, maker(i)] - Min[p, i] - Back[p, i] - W[p, maker(i)]
    held[p] = sum of size[i] H[p, i]
    held[p] - v's own tensors among them + footprint[v] R[p, v] <= the budget
    """
    R, S, Min, H, held, maker, size = m.R, m.S, m.Min, m.H, m.held, m.maker, m.size

    @m.constraint(H)
    def held_through(p: int, i: int) -> Relation:
        return H[p, i] >= S[m.following[p], i] - R[p, maker[i]] - Min[p, i] - m.Back[p, i] - m.W[p, maker[i]]

    @m.constraint(held)
    def held_in_all(p: int) -> Relation:
        return held[p] == pyo.quicksum(size[i] * H[p, i] for i in m.through[p])

    @m.constraint(m.bursts)
    def rerun_fits(p: int, v: int) -> Relation:
        return m.ram_in_burst(p, v) <= m.budget
