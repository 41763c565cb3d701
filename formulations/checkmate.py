"""Checkmate's MILP (Jain et al., MLSys 2020)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyomo.environ as pyo

from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import groups, staged
from remat_opt.formulations.base import Formulation, Round
from remat_opt.problem import Problem
from remat_opt.schedule import Schedule
from remat_opt.scheduling.stages import Stage, schedule_from_stages, stages_of
from remat_opt.simulator import Replay, replay
from remat_opt.units import require_number

_STAGE_RULES = ("frontier", "every-operation", "sinks")


@dataclass(frozen=True, kw_only=True)
class Checkmate(Formulation):
    """The full staged model, which takes a user's own constraints.

    stage_rule: "frontier" ends stage t with operation t. "every-operation" and "sinks" only ask that
        those run in some stage, and so need `reorder`.
    perturbation: scale each cost by a random factor within 1 +- this, to break ties. It voids the bound.
    perturbation_seed: the seed of those factors.
    first_solve_within: a schedule. A short first solve keeps no tensor that it does not keep.
    max_operations: refuse a larger graph; None lifts the limit.
    """

    name: ClassVar[str] = "checkmate"
    bound_class: ClassVar[str] = "staged"

    stage_rule: str = "frontier"
    perturbation: float = 0.0
    perturbation_seed: int = 0
    first_solve_within: Schedule | None = None
    max_operations: int | None = staged.MAX_OPERATIONS

    def __post_init__(self) -> None:
        if self.stage_rule not in _STAGE_RULES:
            raise OptionError(unknown("stage_rule", self.stage_rule, _STAGE_RULES))
        require_number("perturbation", self.perturbation, least=0)
        require_number("perturbation_seed", self.perturbation_seed, least=0, whole=True)
        if self.perturbation >= 1:
            raise OptionError(
                f"A perturbation of {self.perturbation} can make costs negative. Keep it below 1."
            )

    def check(self, problem: Problem) -> None:
        adaptive_form = "adaptive-offload" if self.pages else "adaptive"
        staged.require_size(problem, self.name, self.max_operations, adaptive_form)
        super().check(problem)
        if self.stage_rule != "frontier" and not problem.rules.reorder:
            raise OptionError(f"The stage rule {self.stage_rule!r} moves first runs. Pass reorder=True.")
        if self.first_solve_within is not None:
            baseline = replay(problem, Schedule(self.first_solve_within))
            if not baseline._complete:
                raise OptionError(f"first_solve_within is not a schedule of this graph. {baseline.message}")

    def build(self, block: pyo.Block, problem: Problem) -> None:
        frontier = self.stage_rule == "frontier"
        layout = staged.lay_out(problem, frontier=frontier, recompute=self.recomputes)
        staged.add_variables(block, layout, relaxed=False)
        if frontier:
            staged.fix_frontier(block)
        else:
            staged.require_runs(block, sinks_only=self.stage_rule == "sinks")
        self._link_stages(block)
        staged.restrict_frees(block)
        staged.account_for_ram(block)
        groups.limit_slowdown(block, counts_first_runs=True)
        groups.minimise_cost(block, counts_first_runs=True, weights=self._perturbed_costs(block))
        block.exact_fit = pyo.ConstraintList()
        if self.first_solve_within is not None:
            allowed = stages_of(problem, Schedule(self.first_solve_within))
            others = sum(kept for (t, i), kept in block.S.items() if i not in allowed[t].kept)
            block.within_baseline = pyo.Constraint(expr=groups.at_most(others, 0))

    def _link_stages(self, block: pyo.Block) -> None:
        staged.require_residency(block)

    def _perturbed_costs(self, block: pyo.Block) -> list[float]:
        costs = np.array(block.scale.compute_costs)
        noise = np.random.default_rng(self.perturbation_seed).uniform(-1, 1, len(costs))
        return (costs * (1 + self.perturbation * noise)).tolist()

    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        return schedule_from_stages(problem, staged.read_stages(block))

    def encode(self, block: pyo.Block, problem: Problem, schedule: Schedule) -> bool:
        stages = stages_of(problem, schedule)
        if (
            any(t not in stages[t].runs for t in range(problem.operation_count))
            and self.stage_rule == "frontier"
        ):
            return False
        self._write(block, stages)
        return replay(problem, self.decode(block, problem)).valid

    def _write(self, block: pyo.Block, stages: list[Stage]) -> None:
        staged.write_stages(block, stages)

    def refine(self, block: pyo.Block, problem: Problem, replay: Replay | None) -> bool:
        if block.component("within_baseline") is not None:
            block.del_component("within_baseline")
            return True
        if replay is None or replay.valid:
            return False
        return staged.cut_off_overflows(block) or groups.cut_off_extras(block)

    def next_round(self, block: pyo.Block) -> Round:
        if block.component("within_baseline") is not None:
            return Round(proves=False, time_share=0.2)
        return Round(proves=not self.perturbation)
