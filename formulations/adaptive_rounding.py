"""Rounding on merged stages, which needs only an LP solver and takes a graph of any size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyomo.core as pyo

from remat_opt._support.units import require_number
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.core.tuning import ADAPTIVE_ROUNDING_REPAIRS
from remat_opt.formulations.adaptive import Adaptive
from remat_opt.formulations.base import built_in
from remat_opt.formulations.merged import refinement, values
from remat_opt.formulations.merged.focus import Focus
from remat_opt.formulations.merged.model import MergedModel
from remat_opt.formulations.samples import Tally
from remat_opt.simulator import Replay, replay

_WHOLE = 1 - 1e-6


class _Relaxation(MergedModel):
    """The adaptive model with no binaries, and the samples drawn in this solve."""

    def __init__(self, block: pyo.Block, focus: Focus) -> None:
        earlier = block.context.model
        self.tally: Tally = earlier.tally if isinstance(earlier, _Relaxation) else Tally()
        self.rounded_down: Replay | None = None
        super().__init__(block, focus, relaxed=True)  # last, since the deadline may cut it short


@built_in
@dataclass(frozen=True, kw_only=True)
class AdaptiveRounding(Adaptive):
    """Solve the LP of `adaptive`, round S, and add points where the schedule that rounds it down overflows.

    samples: how many random roundings of each LP to try, beside the one that rounds down.
    repair: make the cheapest overflowing samples fit by eviction.
    """

    name: ClassVar[str] = "adaptive-rounding"
    _takes_assistance: ClassVar[bool] = False

    samples: int = 30
    repair: bool = True

    def __post_init__(self) -> None:
        require_number("samples", self.samples, least=0, whole=True)

    def _first_extent(self, operations: int) -> None:
        return None

    def _new_model(self, block: pyo.Block, focus: Focus) -> MergedModel:
        return _Relaxation(block, focus)

    def encode(self, block: pyo.Block, problem: Problem, schedule: Schedule) -> bool:
        return False

    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        m = _Relaxation.of(block)
        m.tally.facts["lp_bound"] = pyo.value(block.cost) * m.scale.cost
        indices = list(m.S)
        kept = np.array([m.S[index].value or 0.0 for index in indices])
        tensors = np.array([i for _, i in indices], np.int64)
        random = np.random.default_rng([m.context.seed, m.context.round])
        # One draw for all of a tensor's points, so that it is not dropped and rerun again and again.
        draws = [random.random(len(m.size))[tensors] for _ in range(self.samples)]
        roundings = {(keep := kept > draw * _WHOLE).tobytes(): keep for draw in [np.ones(len(kept)), *draws]}
        samples = []
        for keep in roundings.values():
            resident = [indices[position] for position in np.flatnonzero(keep)]
            samples.append(replay(problem, values.schedule_keeping(m, resident)))
            if m.context.clock.expired:
                break
        m.rounded_down = samples[0]
        return m.tally.best_of(samples, repairs=ADAPTIVE_ROUNDING_REPAIRS * self.repair).schedule

    def _next_focus(self, m: MergedModel, replay: Replay) -> Focus:
        assert isinstance(m, _Relaxation)
        assert m.rounded_down is not None
        resident, rerun = m.S.chosen(above=_WHOLE), m.R.chosen(above=1 - _WHOLE)
        return refinement.refined_focus(m, m.rounded_down, resident, rerun)

    def restart(self, block: pyo.Block) -> None:
        _Relaxation.of(block).tally = Tally()

    def report(self, block: pyo.Block) -> Mapping[str, Any]:
        return {**super().report(block), **_Relaxation.of(block).tally.report()}
