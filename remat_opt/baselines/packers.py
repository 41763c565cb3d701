"""Three ways to solve a 0/1 knapsack, each made ready once for many capacities."""

from collections.abc import Callable, Sequence

import numpy as np
import pyomo.core as pyo

from remat_opt._support.clock import Clock, check_time
from remat_opt.solvers import Request, Solver

Packer = Callable[[int], list[int]]  # from a capacity to the items taken

_FRONTIER = 8192  # the DP is exact while it has no more undominated states than this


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
