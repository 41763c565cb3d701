"""What a schedule's transfers could do with the RAM that it leaves unused.

It is read from steps in which every tensor is freed as early as it can be. Each page-in is taken to come
just before the step that needs it, where it is *due*. The end counts as one more step.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from remat_opt._support.jit import inner
from remat_opt.core.graph import Bools, Floats, GraphArrays, Ints
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, PAGE_OUT

UNLIMITED = 2**62
NONE = -1
READS, WRITES, FULLEST = range(3)


class Steps(NamedTuple):
    actions: NDArray[np.int8]
    nodes: Ints


class Rooms(NamedTuple):
    """By operation, and for the end: the capacity at its first run, and in the burst that follows."""

    during: Ints
    after: Ints


class Slack(NamedTuple):
    # by step
    spare: Ints  # bytes; negative over the budget, and UNLIMITED where nothing is computed
    time: Floats  # when it starts, with no stalls
    incoming: Ints  # the bytes that are due
    evicts: Bools  # it frees a tensor that comes back by a page-in, in this step or the next
    # by read, in the order in which they are due
    read: Ints
    due: Ints
    gone: Ints  # the step that freed it
    # the tensors to write, in the order in which they are evicted
    writes: Ints
    # by tensor
    made: Ints  # the step that makes the copy to be written
    evicted: Ints  # the step that frees that copy, or the end
    next_use: Ints
    next_read: Ints
    is_resident: Bools
    has_run: Bools  # by operation
    found: Ints  # how many READS and WRITES, and the FULLEST step


def rooms_of(problem: Problem, order: Ints) -> Rooms:
    """For first runs in this order."""
    rank = np.append(np.argsort(order), len(order))
    during, before = problem.limits.capacities(problem.capacity, rank, len(rank))
    return Rooms(during[rank], np.append(before[1:], problem.capacity)[rank])


def new_slack(graph: GraphArrays, steps: int) -> Slack:
    def ints(count: int) -> Ints:
        return np.zeros(count, np.int64)

    tensors = len(graph.size)
    return Slack(
        spare=ints(steps + 1),
        time=np.zeros(steps + 1),
        incoming=ints(steps + 1),
        evicts=np.zeros(steps + 1, np.bool_),
        read=ints(steps),
        due=ints(steps),
        gone=ints(steps),
        writes=ints(tensors),
        made=ints(tensors),
        evicted=ints(tensors),
        next_use=ints(tensors),
        next_read=ints(tensors),
        is_resident=np.zeros(tensors, np.bool_),
        has_run=np.zeros(len(graph.recomputable), np.bool_),
        found=ints(3),
    )


@inner
def measure(
    graph: GraphArrays, seconds: Floats, rooms: Rooms, steps: Steps, first: int, slack: Slack
) -> float:
    """Fill `slack` for the steps from `first` on. Returns the sum of their overflows."""
    _find_transfers(graph, steps, first, slack)
    _sort_reads(slack)
    actions, nodes, end = steps.actions, steps.nodes, len(steps.actions)
    for operation in range(len(slack.has_run)):
        slack.has_run[operation] = False
    ram, burst_room, time, overflow, writes, fullest = 0, 0, 0.0, 0.0, 0, end
    slack.spare[end], has_stored = UNLIMITED, len(graph.last_version) > 0
    for step in range(first, end + 1):
        slack.spare[step], slack.time[step] = UNLIMITED, time
        ram += slack.incoming[step]
        if step == end:
            slack.spare[step] = rooms.during[len(slack.has_run)] - ram
        elif actions[step] == COMPUTE:
            operation, room = graph.producer[nodes[step]], burst_room
            if not slack.has_run[operation]:
                slack.has_run[operation] = True
                room, burst_room = rooms.during[operation], rooms.after[operation]
            room -= graph.workspace[operation]
            for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
                if slack.is_resident[tensor]:
                    room -= graph.size[tensor]
                else:
                    ram += graph.size[tensor]
                slack.is_resident[tensor] = True
                if has_stored and slack.evicted[tensor] == end:  # it never leaves, so its turn is now
                    slack.writes[writes] = tensor
                    writes += 1
            slack.spare[step] = room - ram
            time += seconds[operation]
        elif actions[step] == FREE:
            ram -= graph.size[nodes[step]]
            slack.is_resident[nodes[step]] = False
            if slack.evicted[nodes[step]] == step and nodes[step] >= len(graph.last_version):
                slack.writes[writes] = nodes[step]
                writes += 1
        overflow += max(-slack.spare[step], 0)
        if slack.spare[step] < slack.spare[fullest] or step == first:
            fullest = step
    slack.found[WRITES], slack.found[FULLEST] = writes, fullest
    return overflow


@inner
def _find_transfers(graph: GraphArrays, steps: Steps, first: int, slack: Slack) -> None:
    """Going backwards. A tensor is written from its last stay before its first page-in."""
    end, reads = len(steps.actions), 0
    for tensor in range(len(graph.size)):
        slack.next_use[tensor], slack.is_resident[tensor] = end, False
        slack.next_read[tensor] = slack.evicted[tensor] = slack.made[tensor] = NONE
    slack.incoming[end] = 0
    for step in range(end - 1, first - 1, -1):
        action, tensor = steps.actions[step], steps.nodes[step]
        slack.incoming[step], slack.evicts[step] = 0, False
        if action == COMPUTE:
            operation = graph.producer[tensor]
            for result in range(tensor, graph.result_stop[operation]):
                if slack.evicted[result] != NONE and slack.made[result] == NONE:
                    slack.made[result] = step
            for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
                slack.next_use[graph.inputs[edge]] = step
        elif action == PAGE_IN:
            slack.read[reads], slack.due[reads] = tensor, slack.next_use[tensor]
            slack.incoming[slack.next_use[tensor]] += graph.size[tensor]
            slack.next_read[tensor] = reads
            reads += 1
        elif action == FREE and slack.next_read[tensor] != NONE:
            slack.gone[slack.next_read[tensor]] = slack.evicted[tensor] = step
            slack.next_read[tensor] = slack.made[tensor] = NONE
            slack.evicts[step] = True
    slack.found[READS] = reads
    if len(graph.last_version):
        _find_write_backs(steps, first, slack)


@inner
def _find_write_backs(steps: Steps, first: int, slack: Slack) -> None:
    """A last version is written though no page-in follows. It counts as evicted where it is freed."""
    end, made = len(steps.actions), first
    for step in range(first, end):
        action, tensor = steps.actions[step], steps.nodes[step]
        if action == COMPUTE:
            made = step
        elif action == PAGE_OUT and slack.evicted[tensor] == NONE:
            slack.made[tensor], slack.evicted[tensor] = made, end
        elif action == FREE and slack.evicted[tensor] == end:
            slack.evicted[tensor], slack.evicts[step] = step, True


@inner
def _sort_reads(slack: Slack) -> None:
    """They were found last first, and reversed they are nearly in order."""
    count = slack.found[READS]
    for read in range(count // 2):
        _swap_reads(slack, read, count - 1 - read)
    for read in range(1, count):
        while read and slack.due[read - 1] > slack.due[read]:
            _swap_reads(slack, read - 1, read)
            read -= 1


@inner
def _swap_reads(slack: Slack, one: int, other: int) -> None:
    slack.read[one], slack.read[other] = slack.read[other], slack.read[one]
    slack.due[one], slack.due[other] = slack.due[other], slack.due[one]
    slack.gone[one], slack.gone[other] = slack.gone[other], slack.gone[one]
