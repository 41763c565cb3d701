"""The heuristics of Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016)."""

import math
from dataclasses import dataclass

from remat_opt._support.units import require_number
from remat_opt.baselines.base import Attempt, Baseline, search_knob, size_settings
from remat_opt.baselines.checkpoints import candidates, forward_sizes, results_of, runs_keeping
from remat_opt.core.problem import Problem
from remat_opt.simulator import Replay


@dataclass(frozen=True, kw_only=True)
class ChenSqrt(Baseline):
    """Of k candidates keep every floor(sqrt k)-th.

    linear: every forward operation is a candidate, not only the articulation points.
    """

    linear: bool = False

    @property
    def name(self) -> str:
        return "chen-sqrt" + "-linear" * self.linear

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        cuts = candidates(problem, linear=self.linear)
        stride = math.isqrt(len(cuts)) or 1
        attempt(runs_keeping(problem, results_of(problem, cuts[stride - 1 :: stride])))


@dataclass(frozen=True, kw_only=True)
class ChenGreedy(Baseline):
    """Add up sizes, and keep the first candidate past the segment size.

    linear: every forward operation is a candidate, not only the articulation points.
    segment_bytes: by default, the size that gives the cheapest schedule that fits.
    """

    linear: bool = False
    segment_bytes: int | None = None

    def __post_init__(self) -> None:
        require_number("segment_bytes", self.segment_bytes, least=0, whole=True)

    @property
    def name(self) -> str:
        return "chen-greedy" + "-linear" * self.linear

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        cuts = set(candidates(problem, linear=self.linear))
        sizes = forward_sizes(problem)

        def with_segments_of(segment_bytes: int) -> Replay:
            kept, filled = [], 0
            for operation, size in sizes.items():
                filled += size
                if operation in cuts and filled > segment_bytes:
                    kept.append(operation)
                    filled = 0
            return attempt(runs_keeping(problem, results_of(problem, kept)), segment_bytes=segment_bytes)

        fixed = self.segment_bytes
        search_knob(size_settings(list(sizes.values())) if fixed is None else [fixed], with_segments_of)
