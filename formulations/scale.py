"""Bringing bytes and costs into the range where solvers are reliable.

No change made here excludes a valid schedule, so its bounds stay true; the simulator catches the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from remat_opt.core.problem import Prices, Problem

_NEGLIGIBLE_SIZE = 1e-7  # of the capacity
_TOLERANCE = 1e-5  # of the capacity; more than any solver lets a row be broken by
_NEGLIGIBLE_COST = 1e-10  # of the base cost
_LEAST_EXPONENT = -1074  # of a float
_LONGEST = 2.0**28  # of a step in the model's unit of time


@dataclass(frozen=True)
class Scale:
    """A model's sizes are in units of `size` bytes, and its objective in units of `cost`."""

    size: float
    cost: float
    capacity: float  # in the model's units, as are the lists
    sizes: list[float]
    workspaces: list[float]
    compute_costs: list[float]
    page_out_costs: list[float]
    page_in_costs: list[float]
    margin: float = 0.0  # what `capacity` has to spare
    # Under channels: the unit of time, and the steps' durations in it.
    time: float = 1.0
    compute_times: Sequence[float] = ()
    write_times: Sequence[float] = ()
    read_times: Sequence[float] = ()

    def room(self, capacity: int) -> float:
        """A smaller capacity in the model's units."""
        return min(capacity / self.size + self.margin, self.capacity)


def scale_of(problem: Problem, *, as_given: bool = False) -> Scale:
    """`as_given` keeps the whole capacity, for a model in which a user's rows may count further bytes."""
    capacity = max(problem.capacity, 0)
    # Small whole numbers are left as they are, so that small models read like their graphs.
    exact = capacity <= 2**12
    if not (as_given or exact):
        capacity = max(usable_capacity(problem), 1)
    size = 1.0 if exact else _unit_for(capacity, 12)
    typical = (
        problem.base_cost
        or _largest_transfer(problem.durations if problem.pays_for_stalls else problem.prices)
        or 1
    )
    cost = 1.0 if problem.whole_costs and typical <= 2**20 else _unit_for(typical, 20)

    def sizes(values: list[int]) -> list[float]:
        # Nothing above the capacity fits, however far above it is.
        clipped = (min(value, 2 * capacity + 1) for value in values)
        return [value / size if value >= _NEGLIGIBLE_SIZE * capacity else 0.0 for value in clipped]

    def costs(values: list[float]) -> list[float]:
        return [min(value / cost, 1e12) if value >= _NEGLIGIBLE_COST * typical else 0.0 for value in values]

    tensor_sizes, workspaces = sizes(problem.size), sizes(problem.workspace)
    # A result that takes no new bytes is taken off the workspace, at the size that the model sees.
    for operation in (*range(problem.indexed.stored_count), *problem.indexed.replaced):
        in_place = sum(tensor_sizes[i] for i in problem.results[operation] if problem.indexed.home[i] >= 0)
        workspaces[operation] = sizes([problem.graph.operations[operation].workspace])[0] - in_place
    compute_costs, page_out_costs, page_in_costs = (costs(prices.tolist()) for prices in problem.prices)
    scale = Scale(
        size,
        cost,
        # The margin keeps a schedule that fits to the byte clear of the solver's tolerances.
        capacity if exact else capacity / size * (1 + _NEGLIGIBLE_SIZE),
        tensor_sizes,
        workspaces,
        compute_costs,
        page_out_costs,
        page_in_costs,
        margin=0.0 if exact else capacity / size * _NEGLIGIBLE_SIZE,
    )
    return scale if problem.rules.channels is None else _with_times(scale, problem)


def usable_capacity(problem: Problem) -> int:
    """Less than the capacity where that is just short of a multiple of the large sizes' common unit.

    No schedule peaks between the two, and a solver's tolerance would admit every plan at that multiple.
    """
    capacity = usable = problem.capacity
    sizes, workspaces = problem.arrays.size, np.array(problem.workspace)
    for unit in np.unique(np.gcd.accumulate(np.sort(sizes)[::-1])).tolist():
        if unit and unit - capacity % unit <= _TOLERANCE * capacity:
            # Twice, since a rerun can hold a second copy of a result.
            odd = 2 * (sizes % unit).sum(dtype=float) + (workspaces % unit).max()
            usable = min(usable, capacity - capacity % unit + math.ceil(odd))
    return usable


def _with_times(scale: Scale, problem: Problem) -> Scale:
    typical = problem.graph.base_cost or _largest_transfer(problem.durations) or 1
    unit = scale.cost if problem.pays_for_stalls else _unit_for(typical, 20)
    compute, write, read = (
        [min(time / unit, _LONGEST) if time >= _NEGLIGIBLE_COST * typical else 0.0 for time in times.tolist()]
        for times in problem.durations
    )
    return replace(scale, time=unit, compute_times=compute, write_times=write, read_times=read)


def _largest_transfer(prices: Prices) -> float:
    return max((price for price in prices.page_in.tolist() if price > 0), default=0.0)


def _unit_for(value: float, bits: int) -> float:
    """A power of two, so that dividing loses no digits, in which the value is about 2 ** bits."""
    return 2.0 ** max(math.ceil(math.log2(value)) - bits, _LEAST_EXPONENT)
