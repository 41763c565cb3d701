"""What a budget such as "70%" is a share of, in a step that also updates the weights."""

from dataclasses import replace

from remat_opt.core.graph import Graph, Node
from remat_opt.core.graph.node import NodeId
from remat_opt.tensorflow.functions import GRADIENT


def of_activations(graph: Graph) -> Graph:
    """The graph with the weights' gradients, their update and convolutions' scratch space in `fixed_ram`.

    No rerun makes those smaller. With a small batch they are most of the peak, and no share could be met.
    """
    update = _update(graph)
    moved, left = [], []
    for node in graph.nodes:
        size = node.cost_ram if node.id in update else 0
        scratch = node.workspace if node.id in update or "Conv" in node.extra.get("op", "") else 0
        moved.append(replace(node, cost_ram=size, workspace=scratch))
        left.append(replace(node, cost_ram=node.cost_ram - size, workspace=node.workspace - scratch))
    reserve = Graph(moved, graph.edges).base_peak
    name, fixed_ram = f"{graph.name} (activations)", graph.fixed_ram + reserve
    return Graph(left, graph.edges, name=name, fixed_ram=fixed_ram, seconds_per_cost=1)


def _update(graph: Graph) -> set[NodeId]:
    """The tensors that are made after the forward pass, and from which no further gradient is computed."""
    feeding: set[NodeId] = set()
    for tensor, reader in reversed(graph.edges):  # which are in the order of their readers
        if GRADIENT in str(reader) or reader in feeding:
            feeding.update((tensor, _operation(graph.node(tensor))))
    start = next((index for index, node in enumerate(graph.nodes) if node.backward), len(graph.nodes))
    return {node.id for node in graph.nodes[start:]} - feeding


def _operation(node: Node) -> NodeId:
    return node.id if node.produced_by is None else node.produced_by
