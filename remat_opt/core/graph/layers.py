"""Deriving a training graph from the layers of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from remat_opt.core.graph import Graph, Node


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """A forward operation, and what its gradient needs to see again. `inputs` omits the network's own.

    `held` is the bytes that it makes inside and keeps for its gradient, such as attention's scores.
    """

    name: str
    size: int
    seconds: float
    backward_seconds: float
    inputs: tuple["Layer", ...]
    saves_inputs: bool = True
    saves_result: bool = False
    recomputable: bool = True
    held: int = 0
    workspace: int = 0
    backward_workspace: int = 0


def training_graph(layers: Sequence[Layer], name: str, fixed_ram: int) -> Graph:
    """Each layer, then in reverse one node for each that holds the gradients of its inputs."""
    nodes = [node for layer in layers for node in _forward_nodes(layer)]
    edges = [(source.name, layer.name) for layer in layers for source in layer.inputs]
    readers: dict[Layer, list[Layer]] = {layer: [] for layer in layers}
    for layer in reversed(layers):
        gradient, sizes = f"{layer.name}_grad", [source.size for source in layer.inputs]
        is_sum = set(sizes) == {layer.size} and not layer.saves_inputs  # its inputs share one gradient
        size = layer.size if is_sum else sum(sizes)
        nodes.append(
            Node(gradient, layer.backward_seconds, size, workspace=layer.backward_workspace, backward=True)
        )
        edges += [(f"{reader.name}_grad", gradient) for reader in readers[layer]]
        edges += [(source.name, gradient) for source in layer.inputs if layer.saves_inputs]
        if layer.saves_result or not readers[layer]:
            edges.append((layer.name, gradient))
        if layer.held:
            edges.append((f"{layer.name}:held", gradient))
        for source in layer.inputs:
            readers[source].append(layer)
    return Graph(nodes, edges, name=name, fixed_ram=fixed_ram, seconds_per_cost=1)


def _forward_nodes(layer: Layer) -> list[Node]:
    result = Node(
        layer.name, layer.seconds, layer.size, workspace=layer.workspace, recomputable=layer.recomputable
    )
    if not layer.held:
        return [result]
    return [result, Node(f"{layer.name}:held", 0, layer.held, produced_by=layer.name)]
