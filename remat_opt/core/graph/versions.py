"""Checking stored tensors, and the results that update them in place."""

from collections.abc import Mapping, Sequence

from remat_opt.core.graph.node import Node, NodeId
from remat_opt.core.graph.structure import Inputs, require_known
from remat_opt.errors import GraphError


def add_updated_inputs(by_id: Mapping[NodeId, Node], inputs: Inputs) -> None:
    """An operation reads what it updates, whether or not an edge says so."""
    updater: dict[NodeId, NodeId] = {}
    for node in by_id.values():
        if node.produced_by is not None and by_id[node.produced_by].stored:
            raise GraphError(
                f"Node {node.id!r} is produced by {node.produced_by!r}, which is stored, and so is no "
                "operation. Mark it as stored too, or name an operation."
            )
        if node.stored and inputs[node.id]:
            raise GraphError(
                f"The stored tensor {node.id!r} has the input {inputs[node.id][0]!r}, but no operation makes "
                f"it. For its next version, add a node with updates={node.id!r}."
            )
        if node.updates is None:
            continue
        require_known(node.updates, by_id, f"updates of {node.id!r}")
        old = by_id[node.updates]
        if not old.stored and old.updates is None:
            raise GraphError(f"Node {node.id!r} updates {old.id!r}, which is not stored. Mark it as stored.")
        if old.cost_ram != node.cost_ram:
            raise GraphError(
                f"Node {node.id!r} takes {node.cost_ram:,} B, and updates {old.id!r}, which takes "
                f"{old.cost_ram:,} B. An update is in place, so give both the same cost_ram."
            )
        if updater.setdefault(old.id, node.id) != node.id:
            raise GraphError(
                f"Both {updater[old.id]!r} and {node.id!r} update {old.id!r}. Let the later one update the "
                "earlier one."
            )
        reads = inputs[_operation_of(node)]
        if old.id not in reads:
            reads.append(old.id)


def check_reads(by_id: Mapping[NodeId, Node], inputs: Inputs, order: Sequence[NodeId]) -> None:
    """Each stored tensor is read, and no version is read after its update."""
    stored = [node.id for node in by_id.values() if node.stored]
    if not stored:
        return
    last_reader = {tensor: operation for operation in order for tensor in inputs[operation]}
    for tensor in (tensor for tensor in stored if tensor not in last_reader):
        raise GraphError(f"No operation reads the stored tensor {tensor!r}. Add its edges, or remove it.")
    for node in by_id.values():
        if node.updates is not None and last_reader[node.updates] != _operation_of(node):
            raise GraphError(
                f"Operation {last_reader[node.updates]!r} reads {node.updates!r} after {node.id!r} has "
                f"updated it in place. Move it before the update, or let it read {node.id!r}."
            )


def _operation_of(node: Node) -> NodeId:
    return node.id if node.produced_by is None else node.produced_by
