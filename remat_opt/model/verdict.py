"""From what a solve found and proved to the status it may claim."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from remat_opt.model.record import Record
from remat_opt.result import Result, Status
from remat_opt.units import format_exact_bytes

_FROM_REPLAY = ("schedule", "cost", "compute_cost", "paging_cost", "peak_ram")


class Claims(NamedTuple):
    method: str
    solver: str | None = None
    bound_class: str | None = None  # of the method's bounds; None where it proves nothing
    infeasibility: str | None = None  # a proof by counting
    customised: bool = False  # the user changed the model
    restricted: bool = False  # recomputation was switched off


def conclude(record: Record, claims: Claims, stats: Mapping[str, Any]) -> Result:
    record.seal()
    problem, best = record.problem, record.best
    bound_class = "any-order" if problem.rules.reorder else claims.bound_class or "given-order"
    status, message = _without_plan(record, claims) if best is None else _with_plan(record, claims)
    if record.clock.interrupted and status in ("feasible", "no_solution"):
        message = f"Interrupted. {message}".strip()
    has_bound = math.isfinite(record.bound) and status != "infeasible"
    if claims.bound_class is None and status != "optimal" and not problem.rules.reorder:
        has_bound = False
    return Result(
        status=status,
        budget=problem.budget,
        lower_bound=problem.as_cost(record.bound) if has_bound else None,
        bound_class=bound_class,
        **vars(problem.rules),
        base_cost=problem.base_cost,
        **{name: getattr(best, name) for name in _FROM_REPLAY if best is not None},
        message=message,
        method=claims.method,
        solver=claims.solver,
        found_by=record.found_by,
        seconds=record.clock.elapsed,
        interrupted=record.clock.interrupted,
        graph_name=problem.graph.name,
        fingerprint=problem.graph.fingerprint,
        stats={**stats, "none_in_class": True} if record.bound == math.inf else stats,
    )


def _with_plan(record: Record, claims: Claims) -> tuple[Status, str]:
    notes = []
    if claims.customised:
        notes.append("The plan and the bound hold under the changes made to the model.")
    if claims.restricted:
        notes.append("The bound holds for schedules that recompute nothing.")
    if record.found_by == "given order":
        notes.append("The graph fits as it is.")
    return "optimal" if record.closed else "feasible", " ".join(notes)


def _without_plan(record: Record, claims: Claims) -> tuple[Status, str]:
    if claims.infeasibility is not None:
        return "infeasible", claims.infeasibility
    problem = record.problem
    lowest = problem.graph.base_peak if record.lowest is None else record.lowest.peak_ram
    limits = format_exact_bytes(problem.budget)
    if problem.rules.max_slowdown is not None:
        limits += f" at a slowdown of at most {problem.rules.max_slowdown:g}"
    if problem.storage_capacity is not None:
        limits += f" with {format_exact_bytes(problem.storage_capacity)} of storage"
    reached = f"The lowest peak reached is {format_exact_bytes(lowest)}."
    if record.lowest is not None and lowest <= problem.budget:
        reached += f" That schedule breaks another limit. {record.lowest.message}"

    if record.bound < math.inf:
        remedy = "Allow more RAM or time" + (
            "" if problem.rules.reorder else ", or try reorder=True (--reorder)"
        )
        return "no_solution", f"No schedule that fits in {limits} was found. {reached} {remedy}."
    if claims.customised:
        return "no_solution", f"No staged schedule fits in {limits} under the changes made to the model."
    if claims.bound_class != "given-order":
        return "no_solution", (
            f"No {claims.bound_class} schedule fits in {limits}, but not every schedule is one. "
            f"{reached} Try the adaptive form."
        )
    if claims.restricted:
        return "no_solution", f"No schedule fits in {limits} without recomputing. {reached} Allow reruns."
    if problem.rules.reorder:
        return "infeasible", f"It is proven that no schedule in any order fits in {limits}. {reached}"
    return "infeasible", (
        f"It is proven that no schedule in the given order fits in {limits}. {reached} "
        "Raise the budget, or let operations move (reorder=True, --reorder)."
    )
