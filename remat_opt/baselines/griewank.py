"""Binomial checkpointing (Griewank and Walther's Revolve, 2000)."""

from bisect import bisect_right
from dataclasses import dataclass
from math import comb

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt._support.units import require_number
from remat_opt.baselines.base import Attempt, Baseline, search_knob
from remat_opt.baselines.checkpoints import candidates, droppable, forward_operations, rerun, results_of
from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Griewank(Baseline):
    """Binomial checkpointing over the candidates and the two ends of the forward pass.

    slots: checkpoints held at once, the network's input among them; by default, the cheapest that fits.
    """

    name = "griewank"
    slots: int | None = None

    def __post_init__(self) -> None:
        require_number("slots", self.slots, least=1, whole=True)

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        forward = forward_operations(problem)
        cuts = sorted({*forward[:1], *candidates(problem), *forward[-1:]})
        # From many slots to few, so that a deadline finds the short schedules tried.
        settings = range(len(cuts) + 1, 0, -1) if self.slots is None else [self.slots]
        search_knob(settings, lambda slots: attempt(_revolve(problem, cuts, slots), slots=slots))


def _checkpoints(start: int, target: int, slots: int) -> list[int]:
    """The states to store on the way from a stored one to `target`; `slots` counts the stored one's."""
    stored = []
    while slots > 1 and start < target:
        states, repeats = target - start + 1, 1
        while comb(slots + repeats, slots) < states:
            repeats += 1
        left, right = comb(slots + repeats - 1, slots), comb(slots + repeats - 2, slots - 1)
        start += max(1, min(left, states - right))
        slots -= 1
        stored.append(start)
    return stored


def _revolve(problem: Problem, cuts: list[int], slots: int) -> Ints:
    """State 0 is the input, and state j the results of cut j - 1."""
    may_drop = droppable(problem)
    stack = [0, *_checkpoints(0, len(cuts), slots)]
    missing = may_drop - results_of(problem, (cuts[state - 1] for state in [*stack[1:], len(cuts)] if state))
    runs: list[int] = []

    def advance_to(state: int) -> None:
        wanted = problem.results[cuts[state - 1]]
        burst = rerun(problem, wanted, missing)
        runs.extend(burst)
        missing.update(may_drop.intersection(results_of(problem, burst)).difference(wanted))

    for operation, node in enumerate(problem.graph.operations):
        check_time()
        for tensor in reversed(problem.inputs[operation]) if node.backward else ():
            if tensor in missing:
                target = bisect_right(cuts, problem.producer[tensor])
                del stack[bisect_right(stack, target) :]
                stored = _checkpoints(stack[-1], target, slots - len(stack) + 1)
                stack += stored
                for state in [*stored, target]:
                    advance_to(state)
                runs += rerun(problem, [tensor], missing)
        runs.append(operation)
    return np.array(runs, np.int64)
