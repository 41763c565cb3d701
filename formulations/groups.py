"""Variables and constraints that the formulations share.

A model is a sequence of stages. `S[t, i]`: tensor i is resident when stage t starts. `R[t, v]`:
operation v runs in stage t. `Min[t, i]`, `Mout[t, i]`: tensor i is paged in, or out, in stage t.
A variable that could only be zero does not exist.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyomo.environ as pyo

from remat_opt.clock import check_time

Term = Any  # a number, a variable or a Pyomo expression
Relation = Any
Pair = tuple[int, int]
Amount = Callable[[pyo.Block, int, int], Term]  # of a tensor in a stage


def binaries(indices: Iterable[tuple[int, ...]], *, relaxed: bool = False, dimen: int = 2) -> pyo.Var:
    index = pyo.Set(initialize=list(indices), dimen=dimen)
    check_time()
    return pyo.Var(index, within=pyo.UnitInterval if relaxed else pyo.Binary)


def entry(variable: pyo.Var, *index: int) -> Term:
    """A variable, or 0 where it does not exist."""
    check_time()  # every constraint passes through here, so building stops at the deadline
    return variable._data.get(index, 0)


def chosen(variable: pyo.Var) -> list[Any]:
    """The indices at which a solved binary is 1. Solvers return values such as 0.9999999."""
    return [index for index, binary in variable.items() if (binary.value or 0) > 0.5]


def assign(variable: pyo.Var, value: Callable[..., float]) -> None:
    """Give each entry that is not fixed the `value` of its index."""
    for index, item in variable.items():
        if not item.fixed:
            item.set_value(
                float(value(*index) if isinstance(index, tuple) else value(index)), skip_validation=True
            )


def at_most(left: Term, right: Term) -> Relation:
    """`left <= right`, where both sides may turn out to be numbers."""
    relation = left <= right
    if isinstance(relation, bool):
        return pyo.Constraint.Skip if relation else pyo.Constraint.Infeasible
    return relation


def kept_or_made(block: pyo.Block, stage: int, tensor: int) -> Term:
    return entry(block.S, stage, tensor) + entry(block.R, stage, block.problem.producer[tensor])


def kept_made_or_paged_in(block: pyo.Block, stage: int, tensor: int) -> Term:
    return kept_or_made(block, stage, tensor) + entry(block.Min, stage, tensor)


def require_inputs(
    block: pyo.Block,
    reads: Sequence[tuple[int, int, int]],
    available: Callable[[pyo.Block, int, int, int], Term],
) -> None:
    """An operation runs only in a stage where each of its inputs is available to it."""

    @block.Constraint(pyo.Set(initialize=reads, dimen=3))
    def input_available(b: pyo.Block, stage: int, tensor: int, operation: int) -> Relation:
        return at_most(b.R[stage, operation], available(b, stage, tensor, operation))


def carry_over(block: pyo.Block, previous: Mapping[int, int], carried: Sequence[Pair], left: Amount) -> None:
    """A stage starts only with tensors that the one before it left behind."""

    @block.Constraint(pyo.Set(initialize=carried, dimen=2))
    def carried_over(b: pyo.Block, stage: int, tensor: int) -> Relation:
        return at_most(b.S[stage, tensor], left(b, previous[stage], tensor))


def minimise_cost(block: pyo.Block, counts_first_runs: bool, weights: Sequence[float] | None = None) -> None:
    """The base cost, plus each rerun and transfer. R may count first runs too, or reruns alone."""
    scale = block.scale
    extra = _price(
        block, counts_first_runs, weights or scale.compute_costs, scale.page_out_costs, scale.page_in_costs
    )
    block.cost = pyo.Objective(expr=block.problem.base_cost / scale.cost + extra)


def limit_slowdown(block: pyo.Block, counts_first_runs: bool) -> None:
    """Reruns and transfers take at most the time that `max_slowdown` leaves."""
    problem = block.problem
    if problem.rules.max_slowdown is None:
        return
    spare = problem.time_cap - problem.graph.base_cost

    def shares(times: list[float]) -> list[float]:
        """In thousandths of the spare time; what cannot fit at all is clipped, and crumbs are dropped."""
        return [
            2e3 if time > 2 * spare else 1e3 * time / spare if time > 1e-7 * spare else 0.0 for time in times
        ]

    taken = _price(block, counts_first_runs, *(shares(times.tolist()) for times in problem.times))
    block.within_slowdown = pyo.Constraint(expr=at_most(taken, 1e3 * (1 + 1e-7)))


def _price(
    block: pyo.Block,
    counts_first_runs: bool,
    compute: Sequence[float],
    page_out: Sequence[float],
    page_in: Sequence[float],
) -> Term:
    priced = [(block.R, compute), (block.component("Mout"), page_out), (block.component("Min"), page_in)]
    total = pyo.quicksum(
        prices[item] * binary
        for variable, prices in priced
        if variable is not None
        for (_, item), binary in variable.items()
        if prices[item]
    )
    return total - sum(compute) if counts_first_runs else total


def smallest_overflow(sizes: Mapping[int, int], room: int) -> list[int]:
    """The fewest of these tensors that exceed `room` together, to the byte."""
    cover: list[int] = []
    for tensor in sorted(sizes, key=lambda tensor: -sizes[tensor]):
        if room < 0:
            break
        cover.append(tensor)
        room -= sizes[tensor]
    return cover


def cut_off_extras(block: pyo.Block) -> bool:
    """Forbid the solved runs and transfers together, if they break the time or storage limit by a hair."""
    problem = block.problem
    taken = {
        name: chosen(variable)
        for name in ("R", "Mout", "Min")
        if (variable := block.component(name)) is not None
    }
    runs = [operation for _, operation in taken["R"]]
    time = sum(times[i] for name, times in zip(taken, problem.times, strict=False) for _, i in taken[name])
    stored = sum(problem.size[i] for i in {i for _, i in taken.get("Mout", ())})
    room = problem.storage_capacity
    if not runs or (time <= problem.time_cap and (room is None or stored <= room)):
        return False
    together = [block.component(name)[index] for name, indices in taken.items() for index in indices]
    block.exact_fit.add(sum(together) <= len(together) - 1)
    return True
