"""PyTorch's `activation_memory_budget` rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyomo.environ as pyo

from remat_opt._support.clock import Clock, check_time
from remat_opt._support.units import require_number
from remat_opt.baselines.base import Attempt, Baseline, search_knob
from remat_opt.baselines.checkpoints import runs_keeping
from remat_opt.baselines.split import saved_candidates
from remat_opt.core.problem import Problem
from remat_opt.errors import OptionError, unknown
from remat_opt.simulator import Replay
from remat_opt.solvers import Request, Solver

Packer = Callable[[int], list[int]]  # from a capacity to the items taken

_FRONTIER = 8192  # the DP is exact while it has no more undominated states than this
_CAPS = 400


@dataclass(frozen=True, kw_only=True)
class Knapsack(Baseline):
    """Save the tensors that avoid most recomputation, within a cap on saved bytes.

    algorithm: "dp", "greedy" or "milp".
    cap: in bytes; by default, the cap that gives the cheapest schedule that fits.
    """

    name = "knapsack"
    algorithm: str = "dp"
    cap: int | None = None

    def __post_init__(self) -> None:
        if self.algorithm not in PACKERS:
            raise OptionError(unknown("knapsack algorithm", self.algorithm, PACKERS))
        require_number("cap", self.cap, least=0, whole=True)

    def propose(self, problem: Problem, attempt: Attempt) -> None:
        tensors = saved_candidates(problem)
        weights = [problem.size[tensor] for tensor in tensors]
        pack = PACKERS[self.algorithm](
            weights, [problem.prices.compute[problem.producer[t]] for t in tensors]
        )

        def with_cap(cap: int) -> Replay:
            taken = pack(cap)
            saved = {tensors[item] for item in taken}
            return attempt(runs_keeping(problem, saved), cap=cap, saved_bytes=sum(weights[i] for i in taken))

        caps = sorted({sum(weights) * step // _CAPS for step in range(_CAPS + 1)}, reverse=True)
        search_knob(caps if self.cap is None else [self.cap], with_cap)


def _greedy(weights: Sequence[int], values: Sequence[float]) -> Packer:
    order = sorted(range(len(weights)), key=lambda i: -values[i] / weights[i] if weights[i] else -np.inf)

    def pack(capacity: int) -> list[int]:
        taken = []
        for item in order:
            if weights[item] <= capacity:
                capacity -= weights[item]
                taken.append(item)
        return taken

    return pack


def _dp(weights: Sequence[int], values: Sequence[float]) -> Packer:
    """Nemhauser and Ullmann's list of undominated (weight, value) states, which serves every capacity."""
    weight, value = np.zeros(1, np.int64), np.zeros(1)
    origins = []
    for item_weight, item_value in zip(weights, values, strict=True):
        check_time()
        count = len(weight)
        weight, value = np.append(weight + item_weight, weight), np.append(value + item_value, value)
        order = np.lexsort((-value, weight))
        order = order[value[order] > np.append(-1, np.maximum.accumulate(value[order])[:-1])]
        order = order[np.linspace(0, len(order) - 1, min(len(order), _FRONTIER)).round().astype(int)]
        weight, value = weight[order], value[order]
        origins.append((count, order.astype(np.int32)))

    def pack(capacity: int) -> list[int]:
        state, taken = int(np.searchsorted(weight, capacity, side="right")) - 1, []
        for item in reversed(range(len(origins))):
            count, order = origins[item]
            taken += [item] * bool(order[state] < count)
            state = int(order[state]) % count
        return taken

    return pack


def _milp(weights: Sequence[int], values: Sequence[float]) -> Packer:
    def pack(capacity: int) -> list[int]:
        items = [item for item, weight in enumerate(weights) if weight <= capacity]
        if sum(weights[item] for item in items) <= capacity:
            return items
        model, best = pyo.ConcreteModel(), max(values) or 1
        model.saved = pyo.Var(items, within=pyo.Binary)
        model.fits = pyo.Constraint(
            expr=sum(1e3 * weights[i] / capacity * model.saved[i] for i in items) <= 1e3
        )
        model.lost = pyo.Objective(expr=sum(1e3 * values[i] / best * (1 - model.saved[i]) for i in items))
        Solver("highs").solve(model, Request(clock=Clock(2.0), gap=1e-6))
        taken = sorted((i for i in items if (model.saved[i].value or 0) > 0.5), key=lambda i: -values[i])
        while sum(weights[item] for item in taken) > capacity:  # by the solver's tolerance
            taken.pop()
        return taken

    return pack


PACKERS = {"dp": _dp, "greedy": _greedy, "milp": _milp}
