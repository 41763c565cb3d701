"""POET's model (Patil et al., ICML 2022): Checkmate with paging to storage, full and adaptive."""

from dataclasses import dataclass
from typing import ClassVar

from remat_opt.core.problem import Problem
from remat_opt.errors import OptionError
from remat_opt.formulations.adaptive import Adaptive
from remat_opt.formulations.base import built_in
from remat_opt.formulations.checkmate import Checkmate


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


@built_in
@dataclass(frozen=True, kw_only=True)
class Offload(_Switches, Checkmate):
    """The full model with Sram, Ssd, Min and Mout. `paging` and `recompute` can each be switched off."""

    name: ClassVar[str] = "offload"

    def check(self, problem: Problem) -> None:
        if self.stage_rule != "frontier":
            raise OptionError(f"'offload' has no stage rule {self.stage_rule!r}. Use 'frontier'.")
        super().check(problem)


@built_in
@dataclass(frozen=True, kw_only=True)
class AdaptiveOffload(_Switches, Adaptive):
    """The merged-stage form of `Offload`, for real graphs."""

    name: ClassVar[str] = "adaptive-offload"
