"""Checkmate's LP relaxation with two-phase rounding: round S, then derive R from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyomo.environ as pyo

from remat_opt._support.units import require_number
from remat_opt.core.graph import Bools, Floats
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.encodings.runs import runs_of, schedule_from_runs
from remat_opt.encodings.stages import runs_from_kept
from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import staged
from remat_opt.formulations.base import Formulation, Round, built_in
from remat_opt.formulations.context import Variables
from remat_opt.formulations.staged import StagedModel, layout
from remat_opt.heuristics.greedy import evict_greedily
from remat_opt.simulator import Replay, replay

_MODES = ("randomized", "threshold", "threshold-sweep", "random-thresholds")
_TIGHTENINGS = (1.0, 0.97, 0.94, 0.9, 0.8)  # the LP's budget in each round, as a share of the true one
_REPAIRS = 30  # overflowing samples repaired in each round, cheapest first


@dataclass
class _Tally:
    """What is reported of the samples."""

    drawn: int = 0
    fitted: int = 0
    first_lp: dict[str, Any] = field(default_factory=dict)
    best_cost: float = float("inf")
    best_origin: dict[str, Any] = field(default_factory=dict)


class _Relaxation(StagedModel):
    """Checkmate's model with no binaries, and the samples drawn from it in this solve."""

    def __init__(self, block: pyo.Block) -> None:
        super().__init__(block, relaxed=True)
        self.tally = _Tally()


@built_in
@dataclass(frozen=True, kw_only=True)
class Rounding(Formulation):
    """Solve the LP, round it many times, and keep the cheapest sample that fits.

    mode: "randomized" keeps each tensor with its fractional S as the probability; "threshold" keeps those
        above 0.5; "threshold-sweep" and "random-thresholds" try `samples` thresholds.
    samples: how many roundings of each LP to replay.
    repair: make the cheapest overflowing samples fit by eviction.
    tighten: also round the LPs of a few smaller budgets. The bound comes from the full budget alone.
    max_operations: refuse a larger graph; None lifts the limit.
    """

    name: ClassVar[str] = "rounding"
    bound_class: ClassVar[str] = "staged"
    takes_constraints: ClassVar[bool] = False

    mode: str = "randomized"
    samples: int = 200
    repair: bool = True
    tighten: bool = True
    max_operations: int | None = layout.MAX_OPERATIONS

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise OptionError(unknown("rounding mode", self.mode, _MODES))
        require_number("samples", self.samples, least=1, whole=True)

    def check(self, problem: Problem) -> None:
        layout.require_size(problem, self.name, self.max_operations, "adaptive")

    def build(self, block: pyo.Block, problem: Problem) -> None:
        m = _Relaxation(block)
        staged.write_model(m)
        m._seal()

    def restart(self, block: pyo.Block) -> None:
        _Relaxation.of(block).tally = _Tally()
        block.U.setub(block.context.scale.capacity)

    def next_round(self, block: pyo.Block) -> Round:
        return Round(proves=block.context.round == 0)

    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        m = _Relaxation.of(block)
        tally, count = m.tally, problem.operation_count
        kept = _dense(m.S, count + 2, len(problem.graph))
        if m.context.round == 0:
            tally.first_lp = {
                "lp_bound": pyo.value(block.cost) * m.scale.cost,
                "fractional_R": _dense(m.R, len(m.stages), count).round(6).tolist(),
                "fractional_S": kept[: len(m.stages)].round(6).tolist(),
            }
        samples = self._replayed_samples(m, kept)
        candidates = [(sample, False) for sample in samples]
        if self.repair:
            overflowing = {sample.cost: sample for sample in samples if not sample.valid}
            for cost in sorted(overflowing)[:_REPAIRS]:
                repaired = evict_greedily(
                    problem, runs_of(problem, overflowing[cost].schedule), look_back=False
                )
                candidates += [] if repaired is None else [(replay(problem, repaired), True)]
        best, was_repaired = min(candidates, key=lambda pair: pair[0]._rank)
        if best.valid and best.cost < tally.best_cost:
            tally.best_cost = best.cost
            tally.best_origin = {"lp_budget_share": _TIGHTENINGS[m.context.round], "repaired": was_repaired}
        return best.schedule

    def _replayed_samples(self, m: _Relaxation, kept: Floats) -> list[Replay]:
        samples, problem, context = [], m.problem, m.context
        for rounded in self._roundings(kept, np.random.default_rng([context.seed, context.round])):
            samples.append(replay(problem, schedule_from_runs(problem, runs_from_kept(problem, rounded))))
            if context.clock.expired:
                break
        m.tally.drawn += len(samples)
        m.tally.fitted += sum(sample.valid for sample in samples)
        return samples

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
        following = block.context.round + 1
        if not self.tighten or replay is None or following == len(_TIGHTENINGS):
            return False
        block.U.setub(_TIGHTENINGS[following] * block.context.scale.capacity)
        return True

    def report(self, block: pyo.Block) -> Mapping[str, Any]:
        tally = _Relaxation.of(block).tally
        share = {"samples": tally.drawn, "share_fit": tally.fitted / tally.drawn} if tally.drawn else {}
        return {**share, **tally.best_origin, **tally.first_lp}


def _dense(variable: Variables, rows: int, columns: int) -> Floats:
    matrix = np.zeros((rows, columns))
    for index, entry in variable.items():
        matrix[index] = entry.value or 0.0
    return matrix.clip(0, 1)
