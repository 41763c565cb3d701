"""Checkmate's MILP (Jain et al., MLSys 2020)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyomo.core as pyo

from remat_opt._support.units import require_number
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.encodings.stages import schedule_from_stages, stages_of
from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import staged
from remat_opt.formulations.base import Round, built_in
from remat_opt.formulations.context import Relation
from remat_opt.formulations.full import FullFormulation
from remat_opt.formulations.staged import StagedModel, cuts, layout, values
from remat_opt.simulator import Replay, replay

_STAGE_RULES = ("frontier", "every-operation", "sinks")
_LIMIT = "within_first_schedule"  # the row of `first_solve_within`
_LIMITED_ROUND = Round(proves=False, time_share=0.2)


@built_in
@dataclass(frozen=True, kw_only=True)
class Checkmate(FullFormulation):
    """The full staged model, to which a user can add any row.

    stage_rule: "frontier" ends stage t with operation t. "every-operation" and "sinks" only ask that
        those run in some stage, and so need `reorder`.
    perturbation: scale each cost by a random factor within 1 +- this, to break ties. It voids the bound.
    perturbation_seed: the seed of those factors.
    first_solve_within: a schedule. A short first solve keeps no tensor that it does not keep.
    max_operations: refuse a larger graph; None lifts the limit.
    borrow: start from the plan and the bound of `adaptive`. Without it, all is the model's own work.
    bare: borrow nothing, and write every row at once.
    """

    name: ClassVar[str] = "checkmate"
    bound_class: ClassVar[str] = "staged"

    stage_rule: str = "frontier"
    perturbation: float = 0.0
    perturbation_seed: int = 0
    first_solve_within: Schedule | None = None
    max_operations: int | None = layout.MAX_OPERATIONS
    borrow: bool = True
    bare: bool = False

    def __post_init__(self) -> None:
        if self.stage_rule not in _STAGE_RULES:
            raise OptionError(unknown("stage_rule", self.stage_rule, _STAGE_RULES))
        require_number("perturbation", self.perturbation, least=0)
        require_number("perturbation_seed", self.perturbation_seed, least=0, whole=True)
        if self.perturbation >= 1:
            raise OptionError(
                f"A perturbation of {self.perturbation} can make costs negative. Keep it below 1."
            )

    @property
    def _borrows(self) -> bool:
        return super()._borrows and not self.perturbation  # whose plan it would hide

    def check(self, problem: Problem) -> None:
        layout.require_size(problem, self.name, self.max_operations, self._for_any_size)
        super().check(problem)
        if self.stage_rule != "frontier" and not problem.rules.reorder:
            raise OptionError(f"The stage rule {self.stage_rule!r} moves first runs. Pass reorder=True.")
        if self.first_solve_within is not None:
            baseline = replay(problem, Schedule(self.first_solve_within))
            if not baseline._complete:
                raise OptionError(f"first_solve_within is not a schedule of this graph. {baseline.message}")

    def build(self, block: pyo.Block, problem: Problem) -> None:
        m = StagedModel(block, frontier=self.stage_rule == "frontier")
        staged.write_model(m, sinks_only=self.stage_rule == "sinks", compute_costs=self._perturbed_costs(m))

    def _perturbed_costs(self, m: StagedModel) -> list[float] | None:
        if not self.perturbation:
            return None
        costs = np.array(m.scale.compute_costs)
        noise = np.random.default_rng(self.perturbation_seed).uniform(-1, 1, len(costs))
        return (costs * (1 + self.perturbation * noise)).tolist()

    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        return schedule_from_stages(problem, values.read_stages(StagedModel.of(block)))

    def encode(self, block: pyo.Block, problem: Problem, schedule: Schedule) -> bool:
        written = values.write_schedule(StagedModel.of(block), schedule)
        return written is not None and replay(problem, written).valid

    def next_round(self, block: pyo.Block) -> Round:
        m = StagedModel.of(block)
        if self.first_solve_within is None or m.context.round > 0:
            block.del_component(_LIMIT)
            return Round(proves=not self.perturbation)
        allowed = stages_of(m.problem, Schedule(self.first_solve_within))

        @m.constraint()
        def within_first_schedule() -> Relation:
            return sum(m.S[t, i] for t, i in m.S if i not in allowed[t].kept) <= 0

        return _LIMITED_ROUND

    def refine(self, block: pyo.Block, problem: Problem, replay: Replay | None) -> bool:
        if block.component(_LIMIT) is not None:
            return True
        if replay is None or replay.valid:
            return False
        m = StagedModel.of(block)
        return self._write_lazy_rows(block) or cuts.cut_off_overflows(m) or cuts.cut_off_extras(m)

    def restart(self, block: pyo.Block) -> None:
        block.del_component(_LIMIT)
