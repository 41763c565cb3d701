"""What a process on the CPU takes beside a plan's tensors."""

import gc

import tensorflow as tf

from remat_opt._support.heap import FRAGMENTATION, LEAST_REAL_BUDGET, return_freed_memory, trim
from remat_opt._support.jit import NUMBA_BYTES
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result

# Measured. They are constants since a saved plan must find the same graph again.
_LIBRARY_BYTES = 40 * 2**20  # the code and the threads that a first step starts
_OPERATION_BYTES = 23 * 2**10  # its kernels, its part of the plan, and what tracing it leaves behind
_FOR_NUMBA = 0.05  # the part of a budget that a quicker search is worth


def counts_real_ram(budget: int) -> bool:
    """Whether a budget is to hold for the whole process."""
    is_on_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return is_on_cpu and budget >= LEAST_REAL_BUDGET


def has_room_for_numba(budget: int) -> bool:
    """Whether the planner may load Numba from the start. It stays in the process."""
    return _FOR_NUMBA * budget >= NUMBA_BYTES


def with_runtime(graph: Graph, *, numba: bool) -> Graph:
    """The graph with the memory that planning and running it take in `fixed_ram`."""
    runtime = _LIBRARY_BYTES + _OPERATION_BYTES * len(graph.operations) + (NUMBA_BYTES if numba else 0)
    return Graph(
        graph.nodes, graph.edges, name=graph.name, fixed_ram=graph.fixed_ram + runtime, seconds_per_cost=1
    )


def keep_heap_within(plan: Result) -> None:
    """Mapping each tensor anew costs time, so a budget with room for a fragmented heap is spared it."""
    peak = plan.peak_ram or 0
    budget = plan.budget or peak
    if counts_real_ram(budget) and FRAGMENTATION * peak > budget:
        return_freed_memory(budget)
        gc.collect()  # a traced graph is full of cycles
        trim()
