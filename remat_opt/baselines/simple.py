"""The baselines that have no options."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from remat_opt._support.clock import is_overdue
from remat_opt.baselines.base import Attempt, Baseline
from remat_opt.baselines.checkpoints import candidates, results_of, runs_keeping
from remat_opt.core.problem import Problem
from remat_opt.encodings.runs import given_runs, runs_of
from remat_opt.encodings.stages import runs_from_kept
from remat_opt.errors import OptionError
from remat_opt.heuristics.greedy import evict_greedily, greedy_ways
from remat_opt.heuristics.orders import list_order

_KEEP_LAST_OPERATIONS = 5000


@dataclass(frozen=True)
class KeepAll(Baseline):
    """Keep every tensor until its last use, and recompute nothing."""

    name = "keep-all"
    needs_backward_pass: ClassVar[bool] = False

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        attempt(given_runs(problem))


@dataclass(frozen=True)
class KeepArticulation(Baseline):
    """Keep only the articulation points of the forward graph."""

    name = "keep-articulation"

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        attempt(runs_keeping(problem, results_of(problem, candidates(problem))))


@dataclass(frozen=True)
class KeepLast(Baseline):
    """Keep only the previous stage's result."""

    name = "keep-last"
    needs_backward_pass: ClassVar[bool] = False

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        count, graph = problem.operation_count, problem.arrays
        if count > _KEEP_LAST_OPERATIONS:
            raise OptionError(
                f"'keep-last' would write about {count**2 // 2:,} runs; its limit is "
                f"{_KEEP_LAST_OPERATIONS:,} operations. Use 'greedy'."
            )
        stage = np.arange(count + 2)[:, None]
        kept = (stage == graph.producer + 1) | ((stage > graph.producer) & graph.output)
        attempt(runs_from_kept(problem, kept))


@dataclass(frozen=True)
class Greedy(Baseline):
    """Evict the lowest cost / (size x distance to the next use) whenever RAM would overflow."""

    name = "greedy"
    needs_backward_pass: ClassVar[bool] = False

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        for way in greedy_ways(problem):
            schedule = evict_greedily(problem, None, **way)
            if schedule is not None:
                attempt(runs_of(problem, schedule))
            elif is_overdue():
                return


@dataclass(frozen=True)
class ListOrder(Baseline):
    """Recompute nothing, and run the ready operation that frees most."""

    name = "list-order"
    reorders = True
    needs_backward_pass: ClassVar[bool] = False

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        attempt(np.array(list_order(problem), np.int64))
