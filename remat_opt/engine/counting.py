"""Proofs that no schedule fits, from counting what must be resident together."""

import math

import numpy as np

from remat_opt._support.units import format_exact_bytes
from remat_opt.core.bound import GIVEN_ORDER, Bound, ScheduleClass
from remat_opt.core.graph import IndexedGraph, Ints
from remat_opt.core.problem import Problem
from remat_opt.engine.verdict import other_remedies

# In these schedules a result that cannot be recomputed stays until its last read.
_CANNOT_EVICT = ScheduleClass(order=GIVEN_ORDER, paging=False)


def prove_by_counting(problem: Problem, target: ScheduleClass) -> Bound | None:
    """An infinite bound on `target` or more, with its reason in words, where counting gives one."""
    graph, needs = problem.graph, problem.indexed.footprints
    stuck = _stuck_bytes(problem.indexed) if _CANNOT_EVICT.includes(target) else np.zeros_like(needs)
    least = graph.fixed_ram + int((needs + stuck).max())
    if least <= problem.budget:
        return None
    if needs.max() > problem.capacity:  # the plainer reason, and one that no order or storage changes
        covers, culprit, scope = ScheduleClass(), int(needs.argmax()), ""
        reason = _what_it_needs(problem, culprit)
    else:
        covers, culprit, scope = (
            _CANNOT_EVICT,
            int((needs + stuck).argmax()),
            " in the given order without paging",
        )
        beside = format_exact_bytes(int(stuck[culprit]))
        reason = f"{_what_it_needs(problem, culprit)}, beside {beside} that cannot be recomputed"
    if graph.fixed_ram:
        reason += f", on top of {format_exact_bytes(graph.fixed_ram)} of fixed_ram"
    advice = f"Raise the budget to at least {format_exact_bytes(least)}{other_remedies(covers)}"
    lacks_unit = 0 < problem.budget < 10**6 and least > 1000 * problem.budget
    advice += f"; a bare number is bytes, so did you mean '{problem.budget}MB'?" if lacks_unit else "."
    message = f"No schedule fits in {format_exact_bytes(problem.budget)}{scope}: {reason}. {advice}"
    return Bound(math.inf, covers, "Counting", message)


def _what_it_needs(problem: Problem, operation: int) -> str:
    amount = format_exact_bytes(int(problem.indexed.footprints[operation]))
    if operation == problem.operation_count:
        return f"the outputs need {amount} together at the end"
    node = problem.graph.operations[operation]
    alias = f" ({node.label})" if node.label != str(node.id) else ""
    return f"operation {node.id!r}{alias} needs {amount} for its inputs, results and workspace"


def _stuck_bytes(indexed: IndexedGraph) -> Ints:
    """At each operation, the run-once results that it does not touch and that are read later."""
    graph, count = indexed.arrays, indexed.operation_count
    size = np.where(graph.recomputable[graph.producer], 0, graph.size)
    change = np.zeros(count + 2, np.int64)
    np.add.at(change, graph.producer + 1, size)
    np.subtract.at(change, graph.last_read + 1, size)
    stuck = np.cumsum(change[: count + 1])
    np.subtract.at(stuck, indexed.readers, size[graph.inputs])
    stuck[count] = 0
    return stuck
