"""Checkmate's model with its stages merged, and refined only where RAM overflows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyomo.environ as pyo

from remat_opt.formulations import groups, merged, refinement
from remat_opt.formulations.base import Formulation
from remat_opt.problem import Problem
from remat_opt.schedule import Schedule
from remat_opt.scheduling.points import read_points, runs_through_points
from remat_opt.scheduling.runs import runs_of, schedule_from_runs
from remat_opt.simulator import Replay


@dataclass(frozen=True, kw_only=True)
class Adaptive(Formulation):
    """The default. It bounds every schedule in the given order, and scales to large graphs."""

    name: ClassVar[str] = "adaptive"
    bound_class: ClassVar[str] = "given-order"
    is_relaxation: ClassVar[bool] = True

    def build(self, block: pyo.Block, problem: Problem) -> None:
        self._write(block, refinement.first_focus(problem))

    def _write(self, block: pyo.Block, focus: merged.Focus) -> None:
        merged.add_variables(block, focus, recompute=self.recomputes)
        supply = self._add_supply(block)
        merged.fit_at_points(block)
        merged.supply_reads(block, supply)
        merged.fit_in_bursts(block, supply)
        groups.limit_slowdown(block, counts_first_runs=False)
        groups.minimise_cost(block, counts_first_runs=False)

    def _add_supply(self, block: pyo.Block) -> groups.Amount:
        """The ways in which a stage can come by a tensor."""
        return groups.kept_or_made

    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        resident: dict[int, set[int]] = {point: set() for point in block.focus.points}
        for point, tensor in groups.chosen(block.S):
            resident[point].add(tensor)
        paged_in = set(groups.chosen(block.Min)) if self.pages else set()
        droppable = (np.array(block.scale.sizes) > 0).tolist()
        runs = runs_through_points(problem, resident, paged_in, droppable, self.recomputes)
        return schedule_from_runs(problem, runs)

    def encode(self, block: pyo.Block, problem: Problem, schedule: Schedule) -> bool:
        seen = read_points(problem, runs_of(problem, schedule), block.focus.points)
        if seen is None:
            return False
        count = problem.operation_count
        groups.assign(block.S, lambda point, tensor: tensor in seen[point].resident)
        groups.assign(block.R, lambda point, operation: operation in seen[point].reruns)
        if self.pages:
            groups.assign(block.Min, lambda point, tensor: count + tensor in seen[point].reruns)
            stored = {run - count for stage in seen.values() for run in stage.reruns}
            groups.assign(block.Mout, lambda _, tensor: tensor in stored)
        merged.assign_held(block, seen)
        return True

    def refine(self, block: pyo.Block, problem: Problem, replay: Replay | None) -> bool:
        focus = block.focus if replay is None else refinement.refined_focus(block, replay)
        if focus == block.focus:
            return False
        for component in list(block.component_objects(descend_into=False)):
            block.del_component(component)
        self._write(block, focus)
        return True

    def report(self, block: pyo.Block) -> Mapping[str, Any]:
        return {"points": len(block.focus.points)}
