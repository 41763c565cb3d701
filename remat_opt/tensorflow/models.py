"""A Keras model as a graph of layers."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from remat_opt._support.units import require_number
from remat_opt.core.graph import Graph, Node
from remat_opt.core.graph.layers import Layer, training_graph
from remat_opt.core.graph.roofline import estimate_seconds
from remat_opt.errors import OptionError, TraceError, unknown
from remat_opt.tensorflow.functions import require_flag
from remat_opt.tensorflow.insides import Insides

Times = Mapping[str, float | tuple[float, float]]


def from_keras(
    model: keras.Model,
    batch_size: int = 1,
    *,
    training: bool = True,
    weights_in_flash: bool = False,
    layer_times: Times | None = None,
) -> Graph:
    """The graph of a functional or sequential model: a node for each layer and for its gradient.

    training: False gives the graph of inference, which has no gradients and keeps its outputs to the end.
    weights_in_flash: in inference, leave the weights out of `fixed_ram`.
    layer_times: measured times by layer name, each a number or (forward, backward); a backward pass
        takes twice the forward one unless given. By default, seconds are estimated from FLOPs and bytes.
    """
    require_number("batch_size", batch_size, least=1, whole=True)
    require_flag("training", training)
    require_flag("weights_in_flash", weights_in_flash)
    if training and weights_in_flash:
        raise OptionError(
            "Training writes the weights, so they cannot stay in flash. Give training=False, or leave out "
            "weights_in_flash."
        )
    function = _functional(model)
    if function is None:
        raise TraceError(
            "Only a functional or sequential model with a known input shape has a graph of layers. Start "
            "it with keras.Input, or use from_function on a function that calls it."
        )
    inputs = [keras.KerasTensor((batch_size, *x.shape[1:]), x.dtype, name=x.name) for x in function.inputs]
    fixed_ram = sum(_bytes(x, x.name) for x in inputs)
    weights = [] if weights_in_flash else model.weights
    gradients = model.trainable_weights if training else []
    fixed_ram += sum(_bytes(weight, weight.path) for weight in [*weights, *gradients])
    walk = _Walk(layer_times, training)
    outputs = walk.through(function, inputs, "")
    for name in (layer_times or {}).keys() - walk.timed:
        raise OptionError(unknown("layer", name, sorted(walk.timed)))
    if not training:
        return _inference_graph(walk.layers, walk.makers(outputs), model.name, fixed_ram)
    loss = Layer(
        name="<loss>", size=4 * batch_size, seconds=0, backward_seconds=0, inputs=walk.makers(outputs)
    )
    return training_graph([*walk.layers, loss], model.name, fixed_ram)


def _inference_graph(layers: list[Layer], outputs: tuple[Layer, ...], name: str, fixed_ram: int) -> Graph:
    if not layers:
        raise TraceError(
            f"In inference, {name!r} only reshapes or passes on its inputs, so there is nothing to plan. "
            "Give the model that it is a part of."
        )
    nodes = [
        Node(
            x.name, x.seconds, x.size, workspace=x.workspace, output=x in outputs, recomputable=x.recomputable
        )
        for x in layers
    ]
    edges = [(source.name, layer.name) for layer in layers for source in layer.inputs]
    return Graph(nodes, edges, name=name, fixed_ram=fixed_ram, seconds_per_cost=1)


class _Walk:
    """Follows a model's own graph with the batch size filled in, entering nested models."""

    def __init__(self, times: Times | None, training: bool) -> None:
        self.times = times
        self.timed: set[str] = set()
        self.layers: list[Layer] = []
        self._insides = Insides(training)
        self._calls: Counter[str] = Counter()
        self._maker: dict[int, tuple[Any, Layer]] = {}  # holds each tensor, so that its id stays its own

    def through(self, function: Any, inputs: Any, prefix: str) -> Any:
        def visit(operation: Any) -> Callable[..., Any]:
            return lambda *args, **kwargs: self._call(operation, prefix, args, kwargs)

        return function._run_through_graph(inputs, operation_fn=visit)

    def makers(self, values: Any) -> tuple[Layer, ...]:
        return tuple(dict.fromkeys(self._maker[id(x)][1] for x in _tensors(values) if id(x) in self._maker))

    def _call(self, operation: Any, prefix: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = prefix + operation.name
        self._calls[name] += 1
        name += f"#{self._calls[name]}" if self._calls[name] > 1 else ""  # a shared layer
        if (nested := _functional(operation)) is not None:
            return self.through(nested, args[0] if args else kwargs["inputs"], f"{name}/")
        spec = operation.compute_output_spec(*args, **kwargs)
        outputs = keras.tree.map_structure(
            lambda x: None if x is None else keras.KerasTensor(x.shape, x.dtype), spec
        )
        read, made = _tensors((args, kwargs)), _tensors(outputs)
        size = sum(_bytes(x, name) for x in made)
        moved = size + sum(_bytes(x, name) for x in [*read, *getattr(operation, "weights", ())])
        inside = self._insides.of(operation, args, kwargs)
        forward, backward = self._seconds(
            operation, name, estimate_seconds(inside.flops, moved + inside.held)
        )
        if inside.views is not None:
            for view, position in zip(made, inside.views, strict=True):
                self._maker.update((id(view), (view, maker)) for maker in self.makers(read[position]))
            return outputs
        layer = Layer(
            name=name,
            size=size,
            seconds=forward,
            backward_seconds=backward,
            inputs=self.makers(read),
            saves_inputs=inside.saves_inputs,
            saves_result=inside.saves_result,
            recomputable=not inside.is_random,
            held=inside.held,
            workspace=inside.workspace,
            backward_workspace=inside.backward_workspace,
        )
        self.layers.append(layer)
        self._maker.update((id(x), (x, layer)) for x in made)
        return outputs

    def _seconds(self, operation: Any, name: str, estimate: float) -> tuple[float, float]:
        if self.times is None:
            return estimate, 2 * estimate
        key = name if name in self.times else operation.name
        if key not in self.times:
            raise OptionError(f"layer_times has no entry for {name!r}. Give every layer a time, if only 0.")
        self.timed.add(key)
        given = self.times[key]
        return (given[0], given[1]) if isinstance(given, tuple | list) else (given, 2 * given)


def _functional(model: Any) -> Any:
    function = model._functional if isinstance(model, keras.Sequential) else model
    return function if hasattr(function, "_run_through_graph") else None


def _tensors(values: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(values) if isinstance(x, keras.KerasTensor)]


def _bytes(tensor: Any, owner: str) -> int:
    if None in tuple(tensor.shape):
        raise TraceError(
            f"{owner!r} has the shape {tuple(tensor.shape)}. Give every input dimension but the batch."
        )
    return math.prod(tensor.shape) * tf.as_dtype(tensor.dtype).size
