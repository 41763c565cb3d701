"""Checkmate's model with its stages merged, and refined only where RAM overflows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyomo.core as pyo

from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.core.tuning import FOLDS_ABOVE
from remat_opt.formulations.base import Formulation, Round, built_in
from remat_opt.formulations.merged import channels, fine_grained, refinement, rows, tightening, values
from remat_opt.formulations.merged.focus import Focus
from remat_opt.formulations.merged.model import MergedModel
from remat_opt.simulator import Replay


@built_in
@dataclass(frozen=True, kw_only=True)
class Adaptive(Formulation):
    """The default. It bounds every schedule in the given order, and scales to large graphs."""

    name: ClassVar[str] = "adaptive"
    bound_class: ClassVar[str] = "given-order"
    is_relaxation: ClassVar[bool] = True

    def build(self, block: pyo.Block, problem: Problem) -> None:
        earlier = block.context.model
        if isinstance(earlier, MergedModel) and earlier.focus.folds:
            focus = earlier.focus
        else:
            focus = refinement.first_focus(problem)
        may_fold = block.context._extent is not None and not (
            problem.rules.constraints or problem.rules.channels or problem.graph.stored_bytes
        )
        self._write(block, replace(focus, folds=may_fold))

    def _first_extent(self, operations: int) -> Any:
        return "folded" if operations > FOLDS_ABOVE else None

    def _write(self, block: pyo.Block, focus: Focus) -> None:
        m = self._new_model(block, focus)
        rows.write_model(m)
        m._seal()

    def _new_model(self, block: pyo.Block, focus: Focus) -> MergedModel:
        return MergedModel(block, focus)

    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        m = MergedModel.of(block)
        if not m.is_linear_for_now or m.context.pages:
            return values.schedule_keeping(m, values.chosen_in_copies(m, m.S))
        # Only a start for the heuristics, and so each round rounds differently.
        threshold = np.random.default_rng([m.context.seed, m.context.round]).uniform(0.15, 0.5)
        return values.schedule_keeping(m, values.kept_by_rounding(m, threshold))

    def encode(self, block: pyo.Block, problem: Problem, schedule: Schedule) -> bool:
        return values.write_schedule(MergedModel.of(block), schedule)

    def refine(self, block: pyo.Block, problem: Problem, replay: Replay | None) -> bool:
        m = MergedModel.of(block)
        hints = m.context._hints
        if hints.is_hard and tightening.can_tighten(m):
            focus = tightening.first_lp_focus(m, hints)
        elif replay is None:
            return False
        elif not m.is_linear_for_now:
            focus = self._next_focus(m, replay)
        elif m.context.pages:
            focus = fine_grained.after_linear_round(m, self._next_focus(m, replay))
        else:
            focus = tightening.tightened_focus(m, hints)
        if focus == m.focus:
            return False
        m.context._clear(block)
        self._write(block, focus)
        MergedModel.of(block).idle_spans = m.idle_spans
        return True

    def next_round(self, block: pyo.Block) -> Round:
        m = MergedModel.of(block)
        if m.context.round == 0 and fine_grained.starts_linear(m):
            m.begin_linear_rounds()
        if m.is_linear_for_now and m.context.pages:
            fine_grained.prefer_short_waits(m)
        return Round()

    def restart(self, block: pyo.Block) -> None:
        MergedModel.of(block).end_linear_rounds()

    def _next_focus(self, m: MergedModel, replay: Replay) -> Focus:
        focus = refinement.refined_focus(m, replay, m.S.chosen(), m.R.chosen())
        return channels.with_stalls(m, replay) if m.problem.rules.channels and focus == m.focus else focus

    def report(self, block: pyo.Block) -> Mapping[str, Any]:
        return {"points": len(MergedModel.of(block).points)}
