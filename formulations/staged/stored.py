"""The rows that make a step with stored tensors repeatable. Stage s is the first in which anything runs."""

import pyomo.core as pyo

from remat_opt.formulations.context import Relation
from remat_opt.formulations.outline import built_in_part
from remat_opt.formulations.staged.model import StagedModel


@built_in_part
def end_as_at_start(m: StagedModel) -> None:
    """For each stored tensor i:

    S[s, i] <= S[end, last(i)] + Min[s - 1, i]
    Min[t, i] <= Ssd[end - 1, last(i)], if it is updated
    sum of size[i] S[end, i] <= the budget
    """
    indexed, end = m.problem.indexed, len(m.stages)
    s, last = indexed.stored_count, indexed.last_version
    if not s:
        return

    @m.constraint(range(s))
    def stays_for_next_step(i: int) -> Relation:
        return m.S[s, i] <= m.S[end, last[i]] + m.Min[s - 1, i]

    @m.constraint((t, i) for t, i in m.Min if i < s <= last[i])
    def written_back(t: int, i: int) -> Relation:
        return m.Min[t, i] <= m.Ssd[end - 1, last[i]]

    @m.constraint()
    def end_fits() -> Relation:
        return pyo.quicksum(m.size[i] * m.S[end, i] for i in m.layout.kept[end]) <= m.budget
