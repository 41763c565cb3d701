"""Checkpointing a forward pass: where it can be cut, and the runs that follow from what is kept."""

from collections.abc import Iterable, Set

import numpy as np

from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem
from remat_opt.encodings.bursts import burst_for


def forward_operations(problem: Problem) -> list[int]:
    return [
        index for index, node in enumerate(problem.graph.operations) if not (node.backward or node.stored)
    ]


def forward_sizes(problem: Problem) -> dict[int, int]:
    """The bytes that each forward operation makes."""
    return {v: sum(problem.size[t] for t in problem.results[v]) for v in forward_operations(problem)}


def results_of(problem: Problem, operations: Iterable[int]) -> set[int]:
    return {tensor for operation in operations for tensor in problem.results[operation]}


def candidates(problem: Problem, *, linear: bool = False) -> list[int]:
    """The articulation points of the undirected forward graph; if `linear`, or there are none, all of it."""
    forward = forward_operations(problem)
    if linear:
        return forward
    import networkx as nx

    whole = nx.Graph((problem.producer[tensor], v) for v in forward for tensor in problem.inputs[v])
    return sorted(nx.articulation_points(whole.subgraph(forward).copy())) or forward


def droppable(problem: Problem) -> set[int]:
    """The tensors that checkpointing may drop: forward ones that can be made again and are no outputs."""
    graph = problem.arrays
    rerunnable = (v for v in forward_operations(problem) if problem.limits.may_rerun[v])
    return {
        tensor for tensor in results_of(problem, rerunnable) if not graph.output[tensor]
    } - problem.limits.kept


def rerun(problem: Problem, tensors: Iterable[int], missing: set[int]) -> list[int]:
    """The reruns that bring back `tensors`, in order. What they make is taken out of `missing`."""
    burst = burst_for(problem, tensors, missing.__contains__)
    missing.difference_update(results_of(problem, burst))
    return burst


def runs_keeping(problem: Problem, kept: Set[int]) -> Ints:
    """Drop the other forward tensors, and rerun each once, when the backward pass first needs it."""
    missing, runs = droppable(problem) - kept, []
    after_forward = False
    for operation, node in enumerate(problem.graph.operations):
        if node.backward and after_forward:  # what was made a moment ago is still there
            missing.difference_update(problem.results[operation - 1])
        if node.backward:
            runs += rerun(problem, problem.inputs[operation], missing)
        runs.append(operation)
        after_forward = not node.backward
    return np.array(runs, np.int64)
