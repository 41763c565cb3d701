"""The relaxation that bounds the default's plan under `reorder`."""

from dataclasses import dataclass
from typing import ClassVar

import pyomo.core as pyo

from remat_opt.core.problem import Problem
from remat_opt.formulations.base import built_in
from remat_opt.formulations.merged import rows, unordered
from remat_opt.formulations.merged.focus import Focus
from remat_opt.formulations.merged.spine import Spine
from remat_opt.formulations.offload import AdaptiveOffload


@built_in
@dataclass(frozen=True, kw_only=True)
class AnyOrder(AdaptiveOffload):
    """The adaptive model, in which the operations off one path choose their stage."""

    name: ClassVar[str] = "adaptive, in any order"
    bound_class: ClassVar[str] = "any-order"

    def build(self, block: pyo.Block, problem: Problem) -> None:
        spine = Spine(problem)
        self._write_on(block, Focus(points=(spine.fullest(),)), spine)

    def _first_extent(self, operations: int) -> None:
        return None

    def _write(self, block: pyo.Block, focus: Focus) -> None:
        self._write_on(block, focus, unordered.UnorderedModel.of(block).spine)

    def _write_on(self, block: pyo.Block, focus: Focus, spine: Spine) -> None:
        m = unordered.UnorderedModel(block, focus, spine)
        unordered.write_order(m)
        rows.write_stages(m)
