"""Recording a forward pass from shapes, and deriving its training graph."""

import math
from dataclasses import dataclass

from remat_opt.graph import Graph, Node
from remat_opt.roofline import estimate_seconds

_BYTES_PER_VALUE = 4


@dataclass(frozen=True, eq=False)
class Layer:
    """A forward operation, and what its gradient needs to see again."""

    name: str
    shape: tuple[int, ...]  # of one sample
    inputs: tuple["Layer", ...] = ()
    flops: int = 0  # for one sample
    weights: int = 0
    saves_inputs: bool = True
    saves_result: bool = False

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Tape:
    """The layers of one network in the order they run. Its input counts as `fixed_ram`."""

    def __init__(self, batch_size: int, sample_shape: tuple[int, ...]) -> None:
        self.batch_size = batch_size
        self.input = Layer("input", sample_shape)
        self.layers: list[Layer] = []

    def add(
        self,
        kind: str,
        shape: tuple[int, ...],
        *inputs: Layer,
        flops: int = 0,
        weights: int = 0,
        saves_inputs: bool = True,
        saves_result: bool = False,
    ) -> Layer:
        name = f"{kind}_{len(self.layers)}"
        self.layers.append(Layer(name, shape, inputs, flops, weights, saves_inputs, saves_result))
        return self.layers[-1]

    def training_graph(self, name: str) -> Graph:
        """Each layer, then in reverse one node per layer that holds the gradients of its inputs."""
        nodes, edges = [], []
        readers: dict[Layer, list[Layer]] = {layer: [] for layer in self.layers}
        for layer in self.layers:
            nodes.append(self._node(layer, layer.name, layer.values, backward=False))
            for source in self._activations(layer):
                edges.append((source.name, layer.name))
                readers[source].append(layer)
        for layer in reversed(self.layers):
            gradient, sources = f"{layer.name}_grad", self._activations(layer)
            # The inputs of a sum share one gradient.
            sizes = [source.values for source in sources] or [0]
            values = max(sizes) if set(sizes) == {layer.values} and not layer.saves_inputs else sum(sizes)
            nodes.append(self._node(layer, gradient, values, backward=True))
            edges += [(f"{reader.name}_grad", gradient) for reader in readers[layer]]
            edges += [(source.name, gradient) for source in sources if layer.saves_inputs]
            if layer.saves_result or not readers[layer]:
                edges.append((layer.name, gradient))
        weights_and_gradients = 2 * sum(layer.weights for layer in self.layers)
        fixed_values = weights_and_gradients + self.batch_size * self.input.values
        return Graph(nodes, edges, name=name, fixed_ram=fixed_values * _BYTES_PER_VALUE)

    def _activations(self, layer: Layer) -> list[Layer]:
        return [source for source in layer.inputs if source is not self.input]

    def _node(self, layer: Layer, name: str, values: int, *, backward: bool) -> Node:
        moved = self.batch_size * (layer.values + sum(x.values for x in layer.inputs)) + layer.weights
        seconds = estimate_seconds(self.batch_size * layer.flops, moved * _BYTES_PER_VALUE)
        size = self.batch_size * values * _BYTES_PER_VALUE
        return Node(name, 2 * seconds if backward else seconds, size, backward=backward)
