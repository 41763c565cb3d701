"""Stepping through a schedule in exact integer bytes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from remat_opt._support.jit import inner, kernel
from remat_opt.core.graph import Bools, GraphArrays, Ints
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, PAGE_OUT

(
    OK,
    UNKNOWN_NODE,
    NOT_AN_OPERATION,
    MISSING_INPUT,
    ALREADY_RESIDENT,
    RUNS_TWICE,
    OUT_OF_ORDER,
    NOT_RESIDENT,
    NOT_STORED,
    NOT_MADE,
    AT_HOME,
    OVERWRITTEN,
) = range(12)


class Machine(NamedTuple):
    """What the steps so far have left behind."""

    resident: Bools  # by tensor
    page_outs: Ints
    page_ins: Ints
    runs: Ints  # by operation
    timeline: Ints  # by step: bytes in RAM, fixed_ram included


def new_machine(graph: GraphArrays, steps: int, at_start: Bools) -> Machine:
    """`at_start` says which of the stored tensors are resident."""
    tensors = len(graph.size)
    machine = Machine(
        resident=np.zeros(tensors, np.bool_),
        page_outs=np.zeros(tensors, np.int64),
        page_ins=np.zeros(tensors, np.int64),
        runs=np.zeros(len(graph.recomputable), np.int64),
        timeline=np.empty(steps, np.int64),
    )
    machine.resident[: len(at_start)], machine.runs[: len(at_start)] = at_start, 1
    return machine


def resident_at_start(graph: GraphArrays, actions: NDArray[np.int8], nodes: Ints) -> Bools:
    """By stored tensor: whether the schedule uses it before any page-in, and so counts on finding it."""
    stored, steps = len(graph.last_version), np.arange(len(actions))
    if not stored:
        return np.zeros(0, np.bool_)

    def first_of(chosen: Bools) -> Ints:
        first = np.full(len(graph.size), len(actions))
        np.minimum.at(first, nodes[chosen & (nodes >= 0)], steps[chosen & (nodes >= 0)])
        return first

    used, operations = first_of((actions == FREE) | (actions == PAGE_OUT)), len(graph.recomputable)
    first_runs = first_of(actions == COMPUTE)[graph.result_start[:operations]]
    np.minimum.at(used, graph.inputs, np.repeat(first_runs, np.diff(graph.input_start[: operations + 1])))
    return used[:stored] < first_of(actions == PAGE_IN)[:stored]


def predecessors(graph: GraphArrays, reorder: bool) -> Ints:
    """For each operation, the one that must have run before it does, or -1."""
    before = np.full(len(graph.recomputable), -1, np.int64)
    ordered = np.flatnonzero(~graph.recomputable) if reorder else np.arange(len(before))
    before[ordered[1:]] = ordered[:-1]
    return before


@kernel
def execute(
    graph: GraphArrays, before: Ints, ram: int, actions: NDArray[np.int8], nodes: Ints, machine: Machine
) -> tuple[int, int, int]:
    """Run until a step is impossible. Returns the steps done, the fault, and the tensor it concerns."""
    return _execute(graph, before, ram, actions, nodes, machine)


@inner
def _execute(
    graph: GraphArrays, before: Ints, ram: int, actions: NDArray[np.int8], nodes: Ints, machine: Machine
) -> tuple[int, int, int]:
    for step in range(len(actions)):
        action, tensor, transient = actions[step], nodes[step], 0
        if tensor < 0:
            return step, UNKNOWN_NODE, tensor
        if action == COMPUTE:
            fault, culprit = _compute_fault(graph, before, machine, tensor)
            if fault != OK:
                return step, fault, culprit
            lasting, transient = _compute(graph, machine, graph.producer[tensor])
            ram += lasting
        elif action in (FREE, PAGE_OUT):
            if not machine.resident[tensor]:
                return step, NOT_RESIDENT, tensor
            if action == FREE:
                machine.resident[tensor] = False
                ram -= graph.size[tensor]
            elif tensor < len(graph.last_version):
                return step, AT_HOME, tensor
            else:
                machine.page_outs[tensor] += 1
        else:
            if _is_overwritten(graph, machine, tensor):
                return step, OVERWRITTEN, tensor
            if machine.page_outs[tensor] == 0 and tensor >= len(graph.last_version):
                return step, NOT_STORED, tensor
            if machine.resident[tensor]:
                return step, ALREADY_RESIDENT, tensor
            machine.resident[tensor] = True
            machine.page_ins[tensor] += 1
            ram += graph.size[tensor]
        machine.timeline[step] = ram + transient
    return len(actions), OK, -1


@inner
def _compute_fault(graph: GraphArrays, before: Ints, machine: Machine, tensor: int) -> tuple[int, int]:
    operation = graph.producer[tensor]
    if tensor < len(graph.last_version):
        return NOT_MADE, tensor
    if graph.result_start[operation] != tensor:
        return NOT_AN_OPERATION, graph.result_start[operation]
    for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
        if not machine.resident[graph.inputs[edge]]:
            is_gone = _is_overwritten(graph, machine, graph.inputs[edge])
            return OVERWRITTEN if is_gone else MISSING_INPUT, graph.inputs[edge]
    if machine.runs[operation] > 0 and not graph.recomputable[operation]:
        return RUNS_TWICE, tensor
    if before[operation] >= 0 and machine.runs[before[operation]] == 0:
        return OUT_OF_ORDER, graph.result_start[before[operation]]
    for result in range(tensor, graph.result_stop[operation]):
        if not machine.resident[result]:
            return OK, tensor
    return ALREADY_RESIDENT, tensor


@inner
def _compute(graph: GraphArrays, machine: Machine, operation: int) -> tuple[int, int]:
    """Returns the bytes that stay, and those held only during the step."""
    lasting, transient = 0, graph.workspace[operation]
    for result in range(graph.result_start[operation], graph.result_stop[operation]):
        if machine.resident[result]:
            transient += graph.size[result]
        else:
            lasting += graph.size[result]
            machine.resident[result] = True
    machine.runs[operation] += 1
    if len(graph.last_version):
        for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
            old = graph.inputs[edge]
            if _is_overwritten(graph, machine, old):
                machine.resident[old] = False
                lasting, transient = lasting - graph.size[old], transient + graph.size[old]
    return lasting, transient


@inner
def _is_overwritten(graph: GraphArrays, machine: Machine, tensor: int) -> bool:
    return graph.next_version[tensor] >= 0 and machine.runs[graph.producer[graph.next_version[tensor]]] > 0
