"""Checking that nodes and edges form a DAG, and putting it in the given order."""

import heapq
from collections.abc import Iterable, Mapping, Sequence

from remat_opt.core.graph.node import Node, NodeId, read_id
from remat_opt.errors import GraphError

Inputs = dict[NodeId, list[NodeId]]


def index_nodes(nodes: Iterable[Node]) -> dict[NodeId, Node]:
    by_id: dict[NodeId, Node] = {}
    for node in nodes:
        if not isinstance(node, Node):
            raise GraphError(f"{node!r} is not a Node. Build each as Node(id, cost_cpu, cost_ram).")
        if node.id in by_id:
            raise GraphError(f"The node id {node.id!r} appears twice. Give each node its own id.")
        by_id[node.id] = node
    if not by_id:
        raise GraphError("The graph has no nodes. Add at least one operation.")
    for node in by_id.values():
        if node.produced_by is not None:
            require_known(node.produced_by, by_id, f"produced_by of {node.id!r}")
            if by_id[node.produced_by].produced_by is not None:
                raise GraphError(
                    f"Node {node.id!r} is produced by {node.produced_by!r}, which is itself a further "
                    "result. Name the operation."
                )
    return by_id


def collect_inputs(by_id: Mapping[NodeId, Node], edges: Iterable[tuple[NodeId, NodeId]]) -> Inputs:
    """The tensors that each operation reads, each once."""
    inputs: dict[NodeId, dict[NodeId, None]] = {n.id: {} for n in by_id.values() if n.produced_by is None}
    for source, target in edges:
        source, target = read_id(source), read_id(target)
        if source not in by_id or target not in by_id:
            for end in (source, target):
                require_known(end, by_id, f"The edge {source!r} -> {target!r}")
        producer = by_id[target].produced_by
        if producer is None:
            inputs[target][source] = None
        elif source != producer:  # an edge from the operation to its own result says nothing new
            raise GraphError(
                f"The edge {source!r} -> {target!r} gives an input to a further result. "
                f"Point it at the operation, {producer!r}."
            )
    return {operation: list(tensors) for operation, tensors in inputs.items()}


def given_order(by_id: Mapping[NodeId, Node], inputs: Inputs, order: Sequence[NodeId] | None) -> list[NodeId]:
    """The stable topological sort of the operations as `order`, or else the nodes, list them."""
    listed = list(inputs) if order is None else _listed_operations(by_id, inputs, order)
    listed.sort(key=lambda operation: not by_id[operation].stored)  # they are there from the start
    rank = {operation: position for position, operation in enumerate(listed)}
    for node in by_id.values():
        if node.produced_by is not None:
            rank[node.id] = rank[node.produced_by]
    parents = [[rank[tensor] for tensor in inputs[operation]] for operation in listed]
    children: list[list[int]] = [[] for _ in listed]
    for child, its_parents in enumerate(parents):
        for parent in its_parents:
            children[parent].append(child)
    waiting = [len(its_parents) for its_parents in parents]
    ready = [position for position, count in enumerate(waiting) if count == 0]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(listed[position])
        for child in children[position]:
            waiting[child] -= 1
            if waiting[child] == 0:
                heapq.heappush(ready, child)
    if len(ordered) < len(listed):
        names = [repr(listed[position]) for position in _find_cycle(parents, waiting)]
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
        raise GraphError(f"The graph has a cycle: {' -> '.join(shown)}. Remove one of these edges.")
    return ordered


def _listed_operations(by_id: Mapping[NodeId, Node], inputs: Inputs, order: Sequence[NodeId]) -> list[NodeId]:
    if isinstance(order, str | Mapping) or not isinstance(order, Iterable):
        raise GraphError(f"The graph's order is {order!r}. Give a list of node ids.")
    listed: dict[NodeId, None] = {}
    for node in map(read_id, order):
        require_known(node, by_id, "The graph's order")
        if node in listed:
            raise GraphError(f"The graph's order lists {node!r} twice. List each operation once.")
        listed[node] = None
    for operation in inputs:
        if by_id[operation].stored:
            listed[operation] = None
        elif operation not in listed:
            raise GraphError(f"The graph's order leaves out {operation!r}. List every operation.")
    return [node for node in listed if node in inputs]


def _find_cycle(parents: list[list[int]], waiting: list[int]) -> list[int]:
    """Every operation that still waits has a parent that waits, so walking back must loop."""
    position = next(position for position, count in enumerate(waiting) if count)
    walked: dict[int, int] = {}
    while position not in walked:
        walked[position] = len(walked)
        position = next(parent for parent in parents[position] if waiting[parent])
    return [position, *reversed(list(walked)[walked[position] :])]


def require_known(node: NodeId, by_id: Mapping[NodeId, Node], where: str) -> None:
    if node not in by_id:
        twin = next((known for known in by_id if str(known) == str(node)), None)
        remedy = "Add the node or correct the id." if twin is None else f"Write it as {twin!r}."
        raise GraphError(f"{where} names {node!r}, which is not a node. {remedy}")
