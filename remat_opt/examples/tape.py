"""Recording a forward pass from shapes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from remat_opt.core.graph import Graph
from remat_opt.core.graph.layers import Layer, training_graph
from remat_opt.core.graph.roofline import estimate_seconds

_BYTES_PER_VALUE = 4


class Activation(NamedTuple):
    shape: tuple[int, ...]  # of one sample
    layer: Layer | None  # None for the network's input

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Tape:
    """The layers of one network in the order they run. Its input counts as `fixed_ram`."""

    def __init__(
        self,
        batch_size: int,
        sample_shape: tuple[int, ...],
        estimate: Callable[[float, float], float] = estimate_seconds,
    ) -> None:
        """`estimate` gives an operation's seconds from its FLOPs and the bytes that it moves."""
        self._estimate = estimate
        self.input = Activation(sample_shape, None)
        self._batch_size = batch_size
        self._layers: list[Layer] = []
        self._fixed_values = batch_size * self.input.values
        self.weight_bytes: dict[str, int] = {}  # by layer, for those that have their own

    def add(
        self,
        kind: str,
        shape: tuple[int, ...],
        *inputs: Activation,
        flops: int = 0,
        weights: int = 0,
        shared: bool = False,
        **saves: bool,
    ) -> Activation:
        """`flops` is for one sample. `shared` weights are an earlier layer's. `saves` are for the `Layer`."""
        moved = self._batch_size * (math.prod(shape) + sum(x.values for x in inputs)) + weights
        seconds = self._estimate(self._batch_size * flops, moved * _BYTES_PER_VALUE)
        layer = Layer(
            name=f"{kind}_{len(self._layers)}",
            size=self._batch_size * math.prod(shape) * _BYTES_PER_VALUE,
            seconds=seconds,
            backward_seconds=2 * seconds,
            inputs=tuple(x.layer for x in inputs if x.layer is not None),
            **saves,
        )
        self._layers.append(layer)
        self._fixed_values += 0 if shared else 2 * weights  # and their gradients
        if weights and not shared:
            self.weight_bytes[layer.name] = weights * _BYTES_PER_VALUE
        return Activation(shape, layer)

    def training_graph(self, name: str) -> Graph:
        return training_graph(self._layers, name, self._fixed_values * _BYTES_PER_VALUE)
