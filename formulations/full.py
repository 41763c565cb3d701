"""What the full formulations share: a borrowed start, and lazy rows on a large graph."""

import pyomo.core as pyo

from remat_opt.formulations.base import Formulation, built_in
from remat_opt.formulations.staged import StagedModel, layout, lazy


@built_in
class FullFormulation(Formulation):
    borrow: bool
    bare: bool

    @property
    def _borrows(self) -> bool:
        return self.borrow and not self.bare

    def _first_extent(self, operations: int) -> layout.Extent | None:
        return None if self.bare or operations <= layout.MAX_WRITTEN_AT_ONCE else layout.Extent()

    def _write_lazy_rows(self, block: pyo.Block) -> bool:
        m = StagedModel.of(block)
        if (extent := lazy.needed_extent(m)) is None:
            return False
        m.context._extent = extent
        m.context._clear(block)
        self.build(block, m.problem)
        return True
