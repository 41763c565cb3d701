"""Proofs that no schedule fits, from counting what must be resident together."""

import math
from typing import NamedTuple

import numpy as np

from remat_opt._support.units import format_exact_bytes
from remat_opt.core.bound import GIVEN_ORDER, Bound, ScheduleClass
from remat_opt.core.graph import Bools, Graph, IndexedGraph, Ints, numbered
from remat_opt.core.problem import Problem
from remat_opt.engine.verdict import other_remedies

# In these schedules a result that cannot be recomputed stays until its last read.
_CANNOT_EVICT = ScheduleClass(order=GIVEN_ORDER, paging=False)


class _Count(NamedTuple):
    covers: ScheduleClass
    cannot_leave: Bools  # by tensor: in those schedules it stays until its last read
    room: Ints  # at each first run, and at the end


def prove_by_counting(problem: Problem, target: ScheduleClass) -> Bound | None:
    """An infinite bound on `target` or more, with its reason in words, where counting gives one."""
    needs, nothing = problem.indexed.footprints, np.zeros(len(problem.indexed.ids), np.bool_)
    producer, limits = problem.arrays.producer, problem.limits
    room = np.full(len(needs), problem.capacity)
    # From the widest class, with the plainest reason, to the narrowest.
    counts = [
        _Count(ScheduleClass(), nothing, room),
        _Count(_CANNOT_EVICT, ~problem.arrays.recomputable[producer], room),
    ]
    if problem.rules.constraints:
        may_leave = limits.may_rerun[producer] | (limits.may_page & target.paging)
        constrained = ScheduleClass(order=GIVEN_ORDER, paging=target.paging, constrained=True)
        counts.append(_Count(constrained, ~may_leave | limits.is_kept, problem.capacities[0]))
    counts = [count for count in counts if count.covers.includes(target)]
    stuck = [_stuck_bytes(problem.indexed, count.cannot_leave) for count in counts]
    for count, beside in zip(counts, stuck, strict=True):
        if (needs + beside > count.room).any():
            least = problem.graph.fixed_ram + int((needs + stuck[-1]).max())
            up_to = problem.graph.fixed_ram + int((needs + beside).max()) - 1
            return Bound(math.inf, count.covers, "counting", _explain(problem, count, beside, least), up_to)
    return None


def fullest_moment(graph: Graph) -> tuple[int, list[int]]:
    """The most bytes that the given order cannot do without at one moment, and the tensors among them."""
    indexed = numbered(graph)
    arrays, stays = indexed.arrays, ~indexed.arrays.recomputable[indexed.arrays.producer]
    needs = indexed.footprints + _stuck_bytes(indexed, stays)
    moment = int(needs.argmax())
    stuck = np.flatnonzero(stays & (arrays.producer < moment) & (moment <= arrays.last_read)).tolist()
    return graph.fixed_ram + int(needs[moment]), sorted(
        {*stuck, *indexed.inputs[moment], *indexed.results[moment]}
    )


def _explain(problem: Problem, count: _Count, stuck: Ints, least: int) -> str:
    covers, fixed_ram, budget = count.covers, problem.graph.fixed_ram, problem.budget
    culprit = int((problem.indexed.footprints + stuck - count.room).argmax())
    reason = _what_it_needs(problem, culprit)
    if stuck[culprit]:
        why = "must stay" if covers.constrained else "cannot be recomputed"
        why += " or is stored" * bool(problem.graph.stored and not covers.constrained)
        reason += f", beside {format_exact_bytes(int(stuck[culprit]))} that {why}"
    if fixed_ram:
        reason += f", on top of {format_exact_bytes(fixed_ram)} of fixed_ram"
    if count.room[culprit] < problem.capacity:
        allowed = format_exact_bytes(fixed_ram + int(count.room[culprit]))
        return f"No schedule in the given order keeps a phase's budget of {allowed}: {reason}. Raise it."
    scope = " in the given order" * (covers.order == GIVEN_ORDER) + " without paging" * (not covers.paging)
    scope += " under the constraints" * covers.constrained
    advice = f"Raise the budget to at least {format_exact_bytes(least)}{other_remedies(problem, covers)}"
    lacks_unit = 0 < budget < 10**6 and least > 1000 * budget
    advice += f"; a bare number is bytes, so did you mean '{budget}MB'?" if lacks_unit else "."
    return f"No schedule fits in {format_exact_bytes(budget)}{scope}: {reason}. {advice}"


def _what_it_needs(problem: Problem, operation: int) -> str:
    amount = format_exact_bytes(int(problem.indexed.footprints[operation]))
    if operation == problem.operation_count:
        return f"the outputs need {amount} together at the end"
    return f"operation {name_of(problem, operation)} needs {amount} for its inputs, results and workspace"


def name_of(problem: Problem, operation: int) -> str:
    node = problem.graph.operations[operation]
    return f"{node.id!r} ({node.label})" if node.label != str(node.id) else repr(node.id)


def _stuck_bytes(indexed: IndexedGraph, cannot_leave: Bools) -> Ints:
    """At each operation, the tensors that cannot leave, that it does not touch, and that are read later."""
    graph, count = indexed.arrays, indexed.operation_count
    size = np.where(cannot_leave, graph.size, 0)
    change = np.zeros(count + 2, np.int64)
    np.add.at(change, graph.producer + 1, size)
    np.subtract.at(change, graph.last_read + 1, size)
    stuck = np.cumsum(change[: count + 1])
    np.subtract.at(stuck, indexed.readers, size[graph.inputs])
    stuck[count] = size[graph.last_version].sum()
    return stuck
