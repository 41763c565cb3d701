"""Proofs that no schedule fits, from counting what must be resident together."""

import numpy as np

from remat_opt.graph import Ints
from remat_opt.problem import Problem
from remat_opt.units import format_exact_bytes


def explain_infeasibility(problem: Problem, *, may_evict_run_once: bool) -> str | None:
    """Why the budget cannot be met, where counting shows it."""
    graph, count = problem.graph, problem.operation_count
    needs = footprints(problem)
    stuck = np.zeros_like(needs) if may_evict_run_once or problem.rules.reorder else _stuck_bytes(problem)
    culprit = int((needs + stuck).argmax())
    least = graph.fixed_ram + int(needs[culprit] + stuck[culprit])
    if least <= problem.budget:
        return None
    if needs.max() > problem.capacity:  # the plainer reason, and one that no order or storage changes
        culprit, stuck = int(needs.argmax()), np.zeros_like(needs)
    if culprit == count:
        reason = f"the outputs need {format_exact_bytes(int(needs[culprit]))} together at the end"
    else:
        operation = graph.operations[culprit]
        alias = f" ({operation.label})" if operation.label != str(operation.id) else ""
        reason = (
            f"operation {operation.id!r}{alias} needs {format_exact_bytes(int(needs[culprit]))} "
            "for its inputs, results and workspace"
        )
    if stuck[culprit]:
        reason += f", beside {format_exact_bytes(int(stuck[culprit]))} that cannot be recomputed"
    if graph.fixed_ram:
        reason += f", on top of {format_exact_bytes(graph.fixed_ram)} of fixed_ram"
    advice = f"Raise the budget to at least {format_exact_bytes(least)}"
    if stuck[culprit]:
        advice += ", or let operations move (reorder=True, --reorder)"
    if problem.budget and least > 1000 * problem.budget and problem.budget < 10**6:
        advice += f"; a bare number is bytes, so did you mean '{problem.budget}MB'"
        return f"No schedule fits in {format_exact_bytes(problem.budget)}: {reason}. {advice}?"
    return f"No schedule fits in {format_exact_bytes(problem.budget)}: {reason}. {advice}."


def footprints(problem: Problem) -> Ints:
    """The bytes that each operation, and last the end, cannot do without."""
    graph, count = problem.arrays, problem.operation_count
    needs = np.append(graph.workspace[:count], graph.size[graph.output].sum())
    np.add.at(needs, graph.producer, graph.size)
    np.add.at(needs, _readers(problem), graph.size[graph.inputs])
    return needs


def _readers(problem: Problem) -> Ints:
    count = problem.operation_count
    return np.repeat(np.arange(count), np.diff(problem.arrays.input_start[: count + 1]))


def _stuck_bytes(problem: Problem) -> Ints:
    """At each operation, the run-once results that it does not touch and that are read later."""
    graph, count = problem.arrays, problem.operation_count
    size = np.where(graph.recomputable[graph.producer], 0, graph.size)
    change = np.zeros(count + 2, np.int64)
    np.add.at(change, graph.producer + 1, size)
    np.subtract.at(change, graph.last_read + 1, size)
    stuck = np.cumsum(change[: count + 1])
    np.subtract.at(stuck, _readers(problem), size[graph.inputs])
    stuck[count] = 0
    return stuck
