"""From what a solve found and proved to the status that it may claim, and the words for it."""

import math
from dataclasses import replace

from remat_opt._support.units import format_exact_bytes
from remat_opt.core.bound import ANY_ORDER, GIVEN_ORDER, ScheduleClass
from remat_opt.core.problem import Problem
from remat_opt.core.result import Status
from remat_opt.engine.incumbent import Incumbent

TRY_PAGING = "page to a storage (storage='nvme', --storage nvme)"
FIND_THE_LEAST = "min_memory (remat-opt min-memory) finds the least that fits."
TRY_REORDERING = "let operations move (reorder=True, --reorder)"


def decide(
    incumbent: Incumbent, target: ScheduleClass, *, settled: bool, customised: bool, timed_out: bool
) -> tuple[Status, str]:
    if incumbent.best is not None:
        return "optimal" if settled else "feasible", _remarks_on_plan(incumbent, target, customised)
    problem, proof = incumbent.problem, incumbent.bound_on(target)
    limits, reached = _limits(problem), _lowest_reached(incumbent)
    if proof.value < math.inf and incumbent.rejected is not None and incumbent.lowest is None:
        return "no_solution", f"The method's schedule cannot be run. {incumbent.rejected.message}"
    if proof.value < math.inf:
        remedy = (
            "Allow more RAM"
            + " or time" * timed_out
            + ("" if problem.rules.reorder or problem.graph.stored else f", or {TRY_REORDERING}")
        )
        return "no_solution", f"No schedule that fits in {limits} was found. {reached} {remedy}."
    if proof.reason:
        return "infeasible", proof.reason

    # Paging aside, `infeasible` speaks of all that the problem allows, not just of all that the method tries.
    covers = proof.covers
    allowed = replace(target, order=ANY_ORDER if problem.rules.reorder else GIVEN_ORDER, reruns=True)
    unpaged = "" if covers.paging else " without paging"
    if customised:
        return (
            "no_solution",
            f"No {covers.order} schedule fits in {limits} under the changes made to the model.",
        )
    if not covers.includes(replace(allowed, reruns=covers.reruns)):
        return "no_solution", (
            f"No {covers.order} schedule fits in {limits}{unpaged}, but not every schedule is one. "
            f"{reached} Try {'adaptive-offload' if covers.paging else 'adaptive'!r}."
        )
    if not covers.includes(allowed):
        return "no_solution", f"No schedule fits in {limits} without recomputing. {reached} Allow reruns."
    order = "any order" if covers.order == ANY_ORDER else "the given order"
    return "infeasible", (
        f"It is proven that no schedule in {order} fits in {limits}{unpaged}. {reached} "
        f"Raise the budget{other_remedies(problem, covers)}. {FIND_THE_LEAST}"
    )


def other_remedies(problem: Problem, covers: ScheduleClass) -> str:
    """What the user can allow that a proof does not cover, to follow the advice to raise the budget."""
    remedies = ["loosen the constraints"] * covers.constrained
    remedies += [TRY_PAGING] * (not covers.paging)
    remedies += [TRY_REORDERING] * (covers.order != ANY_ORDER and not problem.graph.stored)
    return "".join(f", or {remedy}" for remedy in remedies)


def _remarks_on_plan(incumbent: Incumbent, target: ScheduleClass, customised: bool) -> str:
    best = incumbent.best
    assert best is not None
    remarks = {
        "The plan and the bound hold under the changes made to the model.": customised,
        "The bound holds for schedules that recompute nothing.": not target.reruns,
        "The graph fits as it is.": incumbent.found_by == "given order",
        f"No {target.order} schedule fits, and this is not one.": incumbent.bound_on(target).value
        == math.inf,
        best._caveat: bool(best._caveat),
    }
    return " ".join(remark for remark, applies in remarks.items() if applies)


def _limits(problem: Problem) -> str:
    limits = format_exact_bytes(problem.budget)
    if problem.rules.max_slowdown is not None:
        limits += f" at a slowdown of at most {problem.rules.max_slowdown:g}"
    if problem.storage_capacity is not None:
        limits += (
            f" with {format_exact_bytes(problem.storage_capacity + problem.graph.stored_bytes)} of storage"
        )
    return limits + " under the constraints" * bool(problem.rules.constraints)


def _lowest_reached(incumbent: Incumbent) -> str:
    problem, lowest = incumbent.problem, incumbent.lowest
    peak = problem.graph.base_peak if lowest is None else lowest.peak_ram
    if lowest is not None and peak <= problem.budget:
        return f"A schedule that peaks at {format_exact_bytes(peak)} breaks another limit. {lowest.message}"
    return f"The lowest peak reached is {format_exact_bytes(peak)}."
