"""Checkmate's LP relaxation with two-phase rounding: round S, then derive R from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyomo.core as pyo

from remat_opt._support.units import require_number
from remat_opt.core.graph import Bools, Floats
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.core.tuning import LP_BUDGET_SHARES, ROUNDING_REPAIRS
from remat_opt.encodings.runs import schedule_from_runs
from remat_opt.encodings.stages import runs_from_kept
from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import staged
from remat_opt.formulations.base import Round, built_in
from remat_opt.formulations.full import FullFormulation
from remat_opt.formulations.samples import Tally
from remat_opt.formulations.staged import StagedModel, layout
from remat_opt.simulator import Replay, replay

_MODES = ("randomized", "threshold", "threshold-sweep", "random-thresholds")


class _Relaxation(StagedModel):
    """Checkmate's model with no binaries, and the samples drawn from it in this solve."""

    def __init__(self, block: pyo.Block) -> None:
        earlier = block.context.model
        super().__init__(block, relaxed=True)
        self.tally: Tally = earlier.tally if isinstance(earlier, _Relaxation) else Tally()
        self.tightening = 0


@built_in
@dataclass(frozen=True, kw_only=True)
class Rounding(FullFormulation):
    """Solve the LP, round it many times, and keep the cheapest sample that fits.

    mode: "randomized" keeps each tensor with its fractional S as the probability; "threshold" keeps those
        above 0.5; "threshold-sweep" and "random-thresholds" try `samples` thresholds.
    samples: how many roundings of each LP to replay.
    repair: make the cheapest overflowing samples fit by eviction.
    tighten: also round the LPs of a few smaller budgets. The bound comes from the full budget alone.
    max_operations: refuse a larger graph; None lifts the limit.
    borrow: take the plan and the bound of `adaptive` where they are better than its own.
    bare: borrow nothing, and write every row at once.
    """

    name: ClassVar[str] = "rounding"
    bound_class: ClassVar[str] = "staged"
    takes_constraints: ClassVar[bool] = False
    _runs_when_settled: ClassVar[bool] = True

    mode: str = "randomized"
    samples: int = 200
    repair: bool = True
    tighten: bool = True
    max_operations: int | None = layout.MAX_OPERATIONS
    borrow: bool = True
    bare: bool = False

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise OptionError(unknown("rounding mode", self.mode, _MODES))
        require_number("samples", self.samples, least=1, whole=True)

    @property
    def _for_any_size(self) -> str:
        return "adaptive-rounding"

    def check(self, problem: Problem) -> None:
        layout.require_size(problem, self.name, self.max_operations, self._for_any_size)

    def build(self, block: pyo.Block, problem: Problem) -> None:
        m = _Relaxation(block)
        staged.write_model(m)
        m._seal()

    def restart(self, block: pyo.Block) -> None:
        m = _Relaxation.of(block)
        m.tally = Tally()
        _tighten(m, 0)

    def next_round(self, block: pyo.Block) -> Round:
        return Round(proves=_Relaxation.of(block).tightening == 0)

    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        m = _Relaxation.of(block)
        count, context = problem.operation_count, m.context
        kept = m.S.as_array(count + 2, len(problem.graph))
        if m.tightening == 0:
            m.tally.facts |= {
                "lp_bound": pyo.value(block.cost) * m.scale.cost,
                "fractional_R": m.R.as_array(len(m.stages), count).round(6).tolist(),
                "fractional_S": kept[: len(m.stages)].round(6).tolist(),
            }
        samples = []
        for rounded in self._roundings(kept, np.random.default_rng([context.seed, context.round])):
            samples.append(replay(problem, schedule_from_runs(problem, runs_from_kept(problem, rounded))))
            if context.clock.expired:
                break
        share, repairs = LP_BUDGET_SHARES[m.tightening], ROUNDING_REPAIRS * self.repair
        return m.tally.best_of(samples, repairs=repairs, lp_budget_share=share).schedule

    def _roundings(self, kept: Floats, random: np.random.Generator) -> Iterator[Bools]:
        if self.mode == "randomized":
            # One draw for all of a tensor's stages gives the same odds, and drops it less often in a row.
            shapes = (kept.shape[1] if sample % 4 else kept.shape for sample in range(self.samples))
            return (random.random(shape) < kept for shape in shapes)
        thresholds = {
            "threshold": np.array([0.5]),
            "threshold-sweep": np.linspace(0, 1, self.samples + 2)[1:-1],
            "random-thresholds": random.random(self.samples),
        }
        return (kept > threshold for threshold in thresholds[self.mode])

    def refine(self, block: pyo.Block, problem: Problem, replay: Replay | None) -> bool:
        m = _Relaxation.of(block)
        if replay is not None and m.tightening == 0 and self._write_lazy_rows(block):
            return True
        if not self.tighten or replay is None or m.tightening + 1 == len(LP_BUDGET_SHARES):
            return False
        _tighten(m, m.tightening + 1)
        return True

    def report(self, block: pyo.Block) -> Mapping[str, Any]:
        return _Relaxation.of(block).tally.report()


def _tighten(m: _Relaxation, step: int) -> None:
    if step != m.tightening:
        m.tightening = step
        m.block.U.setub(budget := LP_BUDGET_SHARES[step] * m.budget)
        for row in m.block.first_run_fits.values():
            row.set_value(row.body <= budget)
