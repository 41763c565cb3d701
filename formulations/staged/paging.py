"""The constraints that POET (Patil et al., ICML 2022) adds to Checkmate's."""

from remat_opt.formulations.context import Relation
from remat_opt.formulations.outline import built_in_part
from remat_opt.formulations.staged.model import StagedModel


@built_in_part
def carry_over_or_page_in(m: StagedModel) -> None:
    """Sram[t, i] <= Sram[t - 1, i] + R[t - 1, maker(i)] + Min[t - 1, i] - the frees of i in stage t - 1.

    Min[t, i] <= Sram[t + 1, i], since the next stage is where a page-in's RAM is counted.
    """
    R, Sram, Min, maker = m.R, m.Sram, m.Min, m.maker

    @m.constraint(Sram)
    def carried_over(t: int, i: int) -> Relation:
        return Sram[t, i] <= Sram[t - 1, i] + R[t - 1, maker[i]] + Min[t - 1, i] - m.freed(t - 1, i)

    @m.constraint(Min)
    def paged_in_to_stay(t: int, i: int) -> Relation:
        return Min[t, i] <= Sram[t + 1, i]


@built_in_part
def track_storage(m: StagedModel) -> None:
    """Ssd[t, i] <= Ssd[t - 1, i] + Mout[t - 1, i]
    Min[t, i] <= Ssd[t, i]
    Mout[t, i] <= Sram[t, i] + R[t, maker(i)]
    """
    R, Sram, Ssd, Min, Mout, maker = m.R, m.Sram, m.Ssd, m.Min, m.Mout, m.maker
    stored = m.problem.indexed.stored_count  # those are on storage from the start

    @m.constraint((t, i) for t, i in Ssd if i >= stored)
    def stays_stored(t: int, i: int) -> Relation:
        return Ssd[t, i] <= Ssd[t - 1, i] + Mout[t - 1, i]

    @m.constraint((t, i) for t, i in Min if i >= stored)
    def paged_in_from_storage(t: int, i: int) -> Relation:
        return Min[t, i] <= Ssd[t, i]

    @m.constraint(Mout)
    def paged_out_from_ram(t: int, i: int) -> Relation:
        return Mout[t, i] <= Sram[t, i] + R[t, maker[i]]
