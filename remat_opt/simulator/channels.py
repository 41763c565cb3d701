"""The time that a schedule takes when its transfers queue on channels beside the compute."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from remat_opt._support.jit import kernel
from remat_opt.core.graph import Floats, GraphArrays, Ints
from remat_opt.core.problem import Prices, Problem
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_OUT, Schedule


class Lanes(NamedTuple):
    """When each step starts and ends. A free takes no time, and starts once it has waited."""

    starts: Floats
    ends: Floats
    stalls: float  # all the waiting, that for the last transfers included


def lanes_of(problem: Problem, schedule: Schedule, channels: int | None) -> Lanes:
    """For steps that can all be run. With no channels, a transfer holds the clock."""
    actions, nodes = schedule._arrays(problem.indexed.ids)
    starts, ends = np.empty(len(actions)), np.empty(len(actions))
    arrived, written = np.zeros(len(problem.graph)), np.zeros(len(problem.graph))
    durations = problem.durations
    stalls = _follow(problem.arrays, durations, channels or 0, actions, nodes, arrived, written, starts, ends)
    return Lanes(starts, ends, stalls)


@kernel
def _follow(
    graph: GraphArrays,
    durations: Prices,
    channels: int,
    actions: NDArray[np.int8],
    nodes: Ints,
    arrived: Floats,
    written: Floats,
    starts: Floats,
    ends: Floats,
) -> float:
    now = writing = reading = stalls = 0.0  # the clock, and until when each channel is busy
    for step in range(len(actions)):
        action, tensor = actions[step], nodes[step]
        if action == COMPUTE:
            operation, start = graph.producer[tensor], now
            for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
                source = graph.inputs[edge]
                start = max(start, arrived[source])
                if (
                    graph.next_version[source] >= 0
                    and graph.producer[graph.next_version[source]] == operation
                ):
                    start = max(start, written[source])  # an update must not change what is being written
            stalls += start - now
            now = end = start + durations.compute[operation]
        elif action == FREE:
            start = max(now, arrived[tensor], written[tensor])
            stalls += start - now
            now = end = start
        elif action == PAGE_OUT:
            start = max(now, writing, arrived[tensor])
            writing = written[tensor] = end = start + durations.page_out[tensor]
        else:
            start = max(now, reading, written[tensor])
            reading = arrived[tensor] = end = start + durations.page_in[tensor]
        if channels == 1:
            writing = reading = max(writing, reading)
        elif channels == 0:
            stalls += end - now
            now = end
        starts[step], ends[step] = start, end
    return stalls + (max(now, writing, reading) - now)
