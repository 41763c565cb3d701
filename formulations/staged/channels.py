"""Channels in the full model, whose moments lie between its stages, before the page-ins."""

import pyomo.core as pyo

from remat_opt.formulations.channels import Channels, Moment, rerun_times
from remat_opt.formulations.context import Relation, Term
from remat_opt.formulations.outline import built_in_part
from remat_opt.formulations.staged.model import StagedModel


@built_in_part
def write_channels(m: StagedModel) -> None:
    """With kept[t, i] = S[t + 1, i] - Min[t, i]:

    Min[t, i] <= A[t, i] <= Ssd[t + 1, i], and kept[t, i] >= 0
    A[t, i] + kept[t, i] <= A[t - 1, i] + kept[t - 1, i] + R[t, maker(i)]
    """
    count, extent = m.problem.operation_count, m.layout.extent
    fullest = int(m.problem.indexed.unplanned_ram.argmax())
    m.A = A = m.variables("A", ((t - 1, i) for t, i in m.Ssd), within=pyo.UnitInterval)

    @m.constraint(index for index in m.Min if index in A)
    def read_if_away(t: int, i: int) -> Relation:
        return m.Min[t, i] <= A[t, i]

    @m.constraint(A)
    def away_if_written(t: int, i: int) -> Relation:
        return A[t, i] <= m.Ssd[t + 1, i]

    @m.constraint(m.Min)
    def kept_once_read(t: int, i: int) -> Relation:
        return m.Min[t, i] <= m.S[t + 1, i]

    @m.constraint((t, i) for t, i in A if t >= m.problem.indexed.stored_count)  # a stored one may start away
    def stays_at_hand(t: int, i: int) -> Relation:
        return A[t - 1, i] + _kept(m, t - 1, i) + m.R[t, m.maker[i]] >= A[t, i] + _kept(m, t, i)

    reruns = rerun_times(m)
    timed = [t for t in range(count) if extent is None or t == fullest or t in extent.accounted]
    moments = [Moment(t + 1, t, {i: A[t, i] for i in m.layout.kept[t + 1] if (t, i) in A}) for t in timed]
    Channels(m, range(count + 1), [reruns[t] for t in range(count + 1)]).write_rows(moments)


def assign_away(m: StagedModel) -> None:
    """Once S, R and Min have a schedule's values."""
    for t, i in reversed(m.A):
        later = m.A[t + 1, i] + _kept(m, t + 1, i) - m.R[t + 1, m.maker[i]] if (t + 1, i) in m.A else 0
        m.A[t, i].set_value(max(0.0, pyo.value(m.Min[t, i]), pyo.value(later - _kept(m, t, i))))


def _kept(m: StagedModel, t: int, i: int) -> Term:
    return m.S[t + 1, i] - m.Min[t, i]
