"""POET's model (Patil et al., ICML 2022): Checkmate with paging to storage, full and adaptive."""

from dataclasses import dataclass
from typing import ClassVar

import pyomo.environ as pyo

from remat_opt.errors import OptionError
from remat_opt.formulations import groups, paging, staged
from remat_opt.formulations.adaptive import Adaptive
from remat_opt.formulations.checkmate import Checkmate
from remat_opt.problem import Problem
from remat_opt.scheduling.stages import Stage


@dataclass(frozen=True, kw_only=True)
class _Switches:
    paging: bool = True
    recompute: bool = True

    @property
    def pages(self) -> bool:
        return self.paging

    @property
    def recomputes(self) -> bool:
        return self.recompute


@dataclass(frozen=True, kw_only=True)
class Offload(_Switches, Checkmate):
    """The full model with Sram, Ssd, Min and Mout. `paging` and `recompute` can each be switched off."""

    name: ClassVar[str] = "offload"

    def check(self, problem: Problem) -> None:
        if self.stage_rule != "frontier":
            raise OptionError(f"'offload' has no stage rule {self.stage_rule!r}. Use 'frontier'.")
        super().check(problem)

    def _link_stages(self, block: pyo.Block) -> None:
        block.Sram = pyo.Reference(block.S)
        if not self.paging:
            super()._link_stages(block)
            return
        paging.page_in_stages(block)
        staged.require_residency(block, lambda b, t, i: staged.left_over(b, t, i) + groups.entry(b.Min, t, i))

    def _write(self, block: pyo.Block, stages: list[Stage]) -> None:
        super()._write(block, stages)
        if self.paging:
            paging.write_transfers(block, stages)


@dataclass(frozen=True, kw_only=True)
class AdaptiveOffload(_Switches, Adaptive):
    """The merged-stage form of `Offload`, for real graphs."""

    name: ClassVar[str] = "adaptive-offload"

    def _add_supply(self, block: pyo.Block) -> groups.Amount:
        if not self.paging:
            return super()._add_supply(block)
        paging.page_between_points(block)
        return groups.kept_made_or_paged_in
