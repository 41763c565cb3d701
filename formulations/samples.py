"""Choosing among the schedules that rounding has drawn."""

import math
from dataclasses import dataclass, field
from typing import Any

from remat_opt.encodings.runs import runs_of
from remat_opt.heuristics.greedy import evict_greedily
from remat_opt.simulator import Replay, replay


@dataclass
class Tally:
    """The samples of one solve."""

    drawn: int = 0
    fitted: int = 0
    best_cost: float = math.inf
    facts: dict[str, Any] = field(default_factory=dict)

    def best_of(self, samples: list[Replay], *, repairs: int, **origin: Any) -> Replay:
        """The best sample, once the cheapest that overflow are repaired. `origin` is reported if it wins."""
        self.drawn += len(samples)
        self.fitted += sum(sample.valid for sample in samples)
        candidates = [(sample, False) for sample in samples]
        overflowing = {sample.cost: sample for sample in samples if not sample.valid}
        for cost in sorted(overflowing)[:repairs]:
            problem = overflowing[cost]._problem
            repaired = evict_greedily(problem, runs_of(problem, overflowing[cost].schedule), look_back=False)
            candidates += [] if repaired is None else [(replay(problem, repaired), True)]
        best, was_repaired = min(candidates, key=lambda pair: pair[0]._rank)
        if best.valid and (best.cost < self.best_cost or (best.cost == self.best_cost and not was_repaired)):
            self.best_cost = best.cost
            self.facts |= {**origin, "repaired": was_repaired}
        return best

    def report(self) -> dict[str, Any]:
        share = {"samples": self.drawn, "share_fit": self.fitted / self.drawn} if self.drawn else {}
        return {**share, **self.facts}
