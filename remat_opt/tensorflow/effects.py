"""Keeping the reads and writes of each variable in order, where a plan may move operations."""

from collections.abc import Iterator
from dataclasses import replace

import tensorflow as tf

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import PlanError
from remat_opt.frontends.planner import Planner
from remat_opt.tensorflow.functions import Traced, viewed

_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})


def ordered_for(planner: Planner, traced: Traced) -> Traced:
    """With an edge between each two operations that must not change places, if the planner moves any."""
    if not planner.reorders:
        return traced
    graph = traced.graph
    edges = dict.fromkeys([*graph.edges, *_conflicts(traced)])
    return replace(
        traced,
        graph=Graph(graph.nodes, edges, name=graph.name, fixed_ram=graph.fixed_ram, seconds_per_cost=1),
    )


def check_order(traced: Traced, plan: Result) -> None:
    """A plan that was solved elsewhere, for the graph of `from_function`, knew of no such edges."""
    computed = [node for action, node in plan.schedule or () if action == "compute"]
    position = {node: index for index, node in enumerate(computed)}
    for first, second in _conflicts(traced):
        if position[first] > position[second]:
            raise PlanError(
                f"The plan runs {second!r} before {first!r}, which uses the same variable, so the results "
                "would change. Plan again with wrap(..., reorder=True), which keeps such pairs in order."
            )


def _conflicts(traced: Traced) -> Iterator[tuple[str, str]]:
    written: dict[str, list[str]] = {}  # by variable: its last write, if any, and the reads since
    read: dict[str, list[str]] = {}
    for name in map(str, traced.graph.order):
        operation = traced.concrete.graph.get_operation_by_name(name)
        for variable in dict.fromkeys(viewed(x).name for x in operation.inputs if x.dtype == tf.resource):
            earlier = written.get(variable, [])
            if operation.type in _READS:
                read.setdefault(variable, []).append(name)
            else:
                earlier = earlier + read.pop(variable, [])
                written[variable] = [name]
            yield from ((other, name) for other in earlier)
