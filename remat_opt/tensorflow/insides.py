"""What a Keras layer holds and computes inside, found by tracing it alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from remat_opt.core.graph import Graph
from remat_opt.errors import TraceError
from remat_opt.tensorflow.functions import GIVEN, VIEWS, Traced, owner, read, viewed
from remat_opt.tensorflow.kernels import IN_PLACE, flops

_STEPS = 4  # a long recurrence is traced for this many steps and for twice as many, and then extended


@dataclass(frozen=True)
class Inside:
    """Bytes are beyond the layer's inputs, its outputs, and the gradients of those and of its weights."""

    flops: int = 0
    held: int = 0
    workspace: int = 0
    backward_workspace: int = 0
    saves_inputs: bool = True
    saves_result: bool = True
    is_random: bool = False
    views: tuple[int, ...] | None = None  # in inference, the input that each output is, if it makes none


class Insides:
    """Traces each of Keras's own layers once for each config and shape."""

    def __init__(self, training: bool) -> None:
        self._trace = _in_training if training else _in_inference
        self._known: dict[str, Inside] = {}

    def of(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inside:
        call = keras.tree.map_structure(
            lambda x: tf.TensorSpec(x.shape, x.dtype) if isinstance(x, keras.KerasTensor) else x,
            (args, kwargs),
        )
        try:
            key = repr((_identity(operation), call))
            if key not in self._known:
                self._known[key] = _extended(self._trace, operation, call)
            return self._known[key]
        except Exception as error:  # a layer is the user's code, and may need real data
            cause = " ".join(str(error).split())[:200]
            raise TraceError(
                f"The layer {operation.name!r} cannot be traced alone, so what it holds is unknown "
                f"({cause}). Make it run inside a tf.function, or use from_function on the training step."
            ) from error


def _identity(operation: Any) -> Any:
    """Another class's config may leave out what matters."""
    if not all(type(layer).__module__.startswith("keras.") for layer in _layers(operation)):
        return id(operation)
    if not isinstance(operation, keras.Layer) or isinstance(operation, keras.layers.Lambda):
        return id(operation)
    return type(operation), {**operation.get_config(), "name": None}


def _layers(operation: Any) -> list[Any]:
    return operation._flatten_layers() if isinstance(operation, keras.Layer) else []


def _extended(trace: Callable[[Any, Any], Inside], operation: Any, call: Any) -> Inside:
    """Each step of a recurrence adds the same, and unrolling thousands would take minutes."""
    args, kwargs = call
    is_recurrent = isinstance(operation, keras.layers.RNN | keras.layers.Bidirectional)
    if not (is_recurrent and args and isinstance(args[0], tf.TensorSpec) and args[0].shape[1] > 2 * _STEPS):
        return trace(operation, call)

    def cut_to(steps: int) -> Inside:
        def cut(x: Any) -> Any:
            return None if x is None else tf.TensorSpec((x.shape[0], steps, *x.shape[2:]), x.dtype)

        mask = {"mask": keras.tree.map_structure(cut, kwargs["mask"])} if "mask" in kwargs else {}
        return trace(operation, ((cut(args[0]), *args[1:]), {**kwargs, **mask}))

    short, long = cut_to(_STEPS), cut_to(2 * _STEPS)
    amounts: dict[str, Any] = {}
    for name in ("flops", "held", "workspace", "backward_workspace"):
        growth = max(0, getattr(long, name) - getattr(short, name))
        amounts[name] = getattr(long, name) + growth * (args[0].shape[1] - 2 * _STEPS) // _STEPS
    return replace(long, **amounts)


@contextmanager
def _unrolled(operation: Any) -> Iterator[None]:
    """A loop holds what its unrolled steps do, but in lists whose size the graph does not give."""
    loops = [
        layer for layer in _layers(operation) if isinstance(layer, keras.layers.RNN) and not layer.unroll
    ]
    try:
        for layer in loops:
            layer.unroll = True
        yield
    finally:
        for layer in loops:
            layer.unroll = False


def _results(operation: Any, call: Any, inputs: Any, training: bool) -> list[Any]:
    given = iter(inputs)
    filled = [next(given) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in keras.tree.flatten(call)]
    args, kwargs = keras.tree.pack_sequence_as(call, filled)
    if isinstance(operation, keras.Layer):
        kwargs = {**kwargs, "training": training}
    with keras.StatelessScope():  # which keeps updates and losses away from the model
        return [x for x in keras.tree.flatten(operation(*args, **kwargs)) if tf.is_tensor(x)]


def _concrete(step: Callable[..., Any], operation: Any, call: Any) -> Any:
    specs = [leaf for leaf in keras.tree.flatten(call) if isinstance(leaf, tf.TensorSpec)]
    with _unrolled(operation):
        return tf.function(step, autograph=False).get_concrete_function(*specs)


def _in_inference(operation: Any, call: Any) -> Inside:
    concrete = _concrete(lambda *inputs: _results(operation, call, inputs, False), operation, call)
    source = concrete.graph
    arguments = [x.name for x in source.inputs[: len(source.inputs) - len(source.internal_captures)]]
    buffers = [viewed(x).name for x in source.outputs]
    if set(buffers) <= set(arguments):
        return Inside(views=tuple(map(arguments.index, buffers)))
    if not any(map(owner, source.outputs)):  # it returns constants
        return Inside()
    graph = read(concrete, lenient=True).graph
    operations = [source.get_operation_by_name(name) for name in graph.order]
    made = sum(node.cost_ram for node in graph.nodes if node.output)
    return Inside(
        flops=sum(map(flops, operations)),
        workspace=max(0, _peak_in_place(graph, operations) - made),
        is_random=any("Random" in operation.type for operation in operations),
    )


def _peak_in_place(graph: Graph, operations: list[Any]) -> int:
    """With no gradient to keep them for, most of a layer's steps write over the one before."""
    last_reader = dict(graph.edges)
    live = peak = 0
    for operation in operations:
        names = [operation.name, *(x.name for x in operation.outputs[1:])]
        first, *further = map(graph.node, names)
        read_here = map(graph.node, {name for x in operation.inputs if (name := owner(x)) is not None})
        ending = [x.cost_ram for x in read_here if last_reader[x.id] == first.id and not x.output]
        reused = first.cost_ram if operation.type in IN_PLACE and first.cost_ram in ending else 0
        live += sum(x.cost_ram for x in (first, *further))
        peak = max(peak, live - reused + first.workspace)
        unread = [x.cost_ram for x in (first, *further) if x.id not in last_reader and not x.output]
        live -= sum(ending) + sum(unread)
    return peak


def _in_training(operation: Any, call: Any) -> Inside:
    seen: dict[str, Any] = {}

    def step(*inputs: Any) -> Any:
        floats = [x for x in inputs if x.dtype.is_floating]
        weights = [weight.value for weight in getattr(operation, "trainable_weights", ())]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = _results(operation, call, inputs, True)
        seen.update(inputs=inputs, results=results, forward=tf.compat.v1.get_default_graph().get_operations())
        targets = [x for x in results if x.dtype.is_floating]
        # Placeholders stand for the gradients that arrive, which are not this layer's to count.
        arriving = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in targets]
        gradients = tape.gradient(targets, [floats, weights], arriving) if targets else [[], []]
        seen["gradients"] = [x for x in tf.nest.flatten(gradients, expand_composites=True) if x is not None]
        return results, seen["gradients"]

    concrete = _concrete(step, operation, call)
    if all(op.type in VIEWS or op.type in GIVEN for op in seen["forward"]):
        return Inside(saves_inputs=False, saves_result=False)
    return _measured(read(concrete, lenient=True), **seen)


def _measured(traced: Traced, inputs: Any, results: Any, forward: Any, gradients: Any) -> Inside:
    graph, first = traced.graph, {operation.name for operation in forward}
    backward = [
        traced.concrete.graph.get_operation_by_name(name) for name in graph.order if name not in first
    ]
    read_later = [x for operation in backward for x in operation.inputs if viewed(x).op.name in first]
    saved, made, returned = ({owner(x) for x in xs} - {None} for xs in (read_later, results, gradients))

    def total(nodes: Any) -> int:
        return sum(graph.node(node).cost_ram for node in nodes)

    def ram_without(nodes: Any) -> list[int]:
        """By operation."""
        rest = [replace(node, cost_ram=0) if node.id in nodes else node for node in graph.nodes]
        return Graph(rest, graph.edges)._indexed.unplanned_ram.tolist()

    held, turn = total(saved - made), len(graph.order) - len(backward)
    workspace = backward_workspace = 0
    if held:  # any other layer is about one kernel, with a bias and an activation that work in place
        workspace = max(ram_without(set())[:turn]) - held - total(made)
        backward_workspace = max(ram_without(made)[turn:]) - held - total(returned)
    return Inside(
        flops=sum(map(flops, forward)),
        held=held,
        workspace=max(0, workspace),
        backward_workspace=max(0, backward_workspace),
        saves_inputs=not {x.name for x in inputs}.isdisjoint(viewed(x).name for x in read_later),
        saves_result=bool(saved & made),
        is_random=any("Random" in operation.type for operation in forward),
    )
