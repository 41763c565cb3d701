"""A TensorFlow function as a graph of operations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_only_resource_input_indices_graph

from remat_opt.core.graph import Graph, Node
from remat_opt.core.graph.roofline import LAUNCH_SECONDS, estimate_seconds
from remat_opt.errors import OptionError, TraceError
from remat_opt.tensorflow.kernels import flops, workspace

# Each result shares the buffer of the input in its position.
VIEWS = frozenset(
    {"Bitcast", "EnsureShape", "ExpandDims", "Identity", "IdentityN", "Reshape", "Squeeze", "StopGradient"}
)
GRADIENT = "gradient_tape/"  # in the name of an operation that a tape adds
GIVEN = frozenset({"Const", "Placeholder"})
_LOOPS = frozenset({"StatelessWhile", "While"})
_CONTROL_FLOW = _LOOPS | {"Case", "If", "StatelessCase", "StatelessIf"}
_SHAPE_BYTES = 64  # for a list of axes or dimensions, whose length is often not inferred


@dataclass(frozen=True)
class Traced:
    """A node's id is its operation's name, or for a further result, its tensor's."""

    concrete: Any
    graph: Graph


def from_function(fn: Callable[..., Any], *specs: Any, weights_in_flash: bool = False) -> Graph:
    """The graph of a function, for arguments like `specs` (specs or tensors).

    weights_in_flash: leave constants, and the variables that the function only reads, out of `fixed_ram`.
    """
    require_flag("weights_in_flash", weights_in_flash)
    traced = trace(fn, specs)
    graph = traced.graph
    if not weights_in_flash:
        return graph
    fixed_ram = graph.fixed_ram - _constant_bytes(traced.concrete)
    return Graph(graph.nodes, graph.edges, name=graph.name, fixed_ram=fixed_ram, seconds_per_cost=1)


def require_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise OptionError(f"{name} is {value!r}. Give True or False.")


def _constant_bytes(concrete: Any) -> int:
    source = concrete.graph
    read_only = {source.inputs[index].name for index in get_read_only_resource_input_indices_graph(source)}
    handles = {id(outer) for outer, inner in source.captures if inner.name in read_only}
    captured = {inner.op for inner in source.internal_captures}
    constants = [x.outputs[0] for x in _needed(source) if x.type == "Const" or x in captured]
    return sum(map(_bytes, [*constants, *(x for x in concrete.variables if id(x.handle) in handles)]))


def trace(fn: Callable[..., Any], specs: Sequence[Any]) -> Traced:
    function = fn if hasattr(fn, "get_concrete_function") else tf.function(fn)
    try:
        concrete = function.get_concrete_function(*specs)
    except (TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[-300:]
        raise TraceError(
            f"The function cannot be traced ({cause}). Check that it runs on such arguments."
        ) from error
    return read(concrete)


def read(concrete: Any, *, lenient: bool = False) -> Traced:
    """`lenient` is for code that the user cannot change, such as Keras's optimizers and metrics.

    Control flow that no gradient passes through is then one operation, and an unknown size is estimated.
    """
    source = concrete.graph
    operations = _needed(source)
    _refuse_control_flow(operations, lenient)
    size = _Estimates() if lenient else _bytes
    fixed_ram = sum(_bytes(variable) for variable in concrete.variables)
    fixed_ram += sum(size(operation.outputs[0]) for operation in operations if operation.type in GIVEN)
    nodes, edges = _nodes_and_edges(source, size)
    return Traced(concrete, Graph(nodes, edges, name=source.name, fixed_ram=fixed_ram, seconds_per_cost=1))


def functions_in(operation: Any) -> Iterator[Any]:
    """Those that a nested function, a branch or a loop calls. Each of these is one operation."""
    for attribute in operation.node_def.attr.values():
        for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            yield operation.graph._get_function(function.name)


def _held_inside(operation: Any) -> int:
    """The most that its functions hold beside its results. A loop holds two turns' results."""
    most = 0
    for function in functions_in(operation):
        nodes, edges = _nodes_and_edges(function.graph, _Estimates())
        if operation.type not in _LOOPS:
            nodes = [replace(node, cost_ram=0) if node.output else node for node in nodes]
        most = max(most, Graph(nodes, edges).base_peak if nodes else 0)
    return most


def _nodes_and_edges(source: Any, size: Callable[[Any], int]) -> tuple[list[Node], list[tuple[str, str]]]:
    outputs = {owner(tensor) for tensor in source.outputs}
    nodes, edges, backward = [], [], set[object]()
    for operation in _needed(source):
        if operation.type not in GIVEN | VIEWS:
            reads = [node for tensor in operation.inputs if (node := owner(tensor)) is not None]
            is_backward = GRADIENT in operation.name or not backward.isdisjoint(reads)
            made = _nodes(operation, outputs, is_backward, size)
            backward.update(node.id for node in made if is_backward)
            nodes += made
            edges += [(tensor, operation.name) for tensor in reads]
    return nodes, edges


def viewed(tensor: Any) -> Any:
    """The tensor whose buffer this one uses."""
    while tensor.op.type in VIEWS:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def owner(tensor: Any) -> str | None:
    """The node whose buffer a tensor uses, or None for an argument or a constant."""
    tensor = viewed(tensor)
    if tensor.op.type in GIVEN:
        return None
    return tensor.name if tensor.value_index else tensor.op.name


def _needed(source: Any) -> list[Any]:
    """The operations that the results and the side effects depend on, in order."""
    operations = source.get_operations()
    needed = {tensor.op for tensor in source.outputs} | {op for op in operations if op._is_stateful}
    for operation in reversed(operations):
        if operation in needed:
            needed.update(tensor.op for tensor in operation.inputs)
    return [operation for operation in operations if operation in needed]


def _refuse_control_flow(operations: list[Any], lenient: bool) -> None:
    found = [operation for operation in operations if operation.type in _CONTROL_FLOW]
    if lenient:
        found = [operation for operation in found if GRADIENT in operation.name]
    if found:
        remedy = (
            "Give a recurrent layer (LSTM, GRU, SimpleRNN) unroll=True, and write other loops in Python."
            if found[0].type in _LOOPS
            else "Use tf.where, or decide in Python."
        )
        raise TraceError(
            f"The operation {found[0].name!r} is control flow ({found[0].type}), which has no set "
            f"schedule. {remedy}"
        )


def _nodes(
    operation: Any, outputs: set[str | None], backward: bool, size: Callable[[Any], int]
) -> list[Node]:
    # A variable is read without a copy.
    makes_nothing = operation.type == "ReadVariableOp" or not operation.outputs
    sizes = [0] if makes_nothing else [size(tensor) for tensor in operation.outputs]
    moved = sum(sizes) + sum(map(size, operation.inputs))
    first = Node(
        operation.name,
        LAUNCH_SECONDS + estimate_seconds(flops(operation), moved),
        sizes[0],
        workspace=workspace(operation) + _held_inside(operation),
        backward=backward,
        output=operation.name in outputs,
        recomputable=not (operation._is_stateful or "Random" in operation.type),
        extra={"op": operation.type},
    )
    return [first] + [
        Node(
            tensor.name, 0, size, backward=backward, output=tensor.name in outputs, produced_by=operation.name
        )
        for tensor, size in zip(operation.outputs[1:], sizes[1:], strict=True)
    ]


class _Estimates:
    """Sizes, where one that depends on the data has as many elements as its operation's largest input.

    That bounds what selects: unique rows, a mask, a sum by segment.
    """

    def __init__(self) -> None:
        self._elements: dict[str, int] = {}

    def __call__(self, tensor: Any) -> int:
        try:
            return _bytes(tensor)
        except TraceError:
            return self._count(tensor) * tensor.dtype.size

    def _count(self, tensor: Any) -> int:
        if tensor.shape.is_fully_defined():
            return tensor.shape.num_elements()
        if tensor.name not in self._elements:
            self._elements[tensor.name] = max(map(self._count, tensor.op.inputs), default=0)
        return self._elements[tensor.name]


def _bytes(tensor: Any) -> int:
    dtype, shape = tf.as_dtype(tensor.dtype), tensor.shape
    if dtype in (tf.resource, tf.variant, tf.string):
        return 0
    if shape.is_fully_defined():
        return shape.num_elements() * dtype.size
    operation = getattr(tensor, "op", None)
    kind = "Variable" if operation is None else operation.type
    if dtype == tf.int32 and kind not in ("Placeholder", "Variable") and (shape.rank or 0) <= 1:
        return _SHAPE_BYTES
    if kind.startswith("FusedBatchNorm") and tensor.value_index:
        return 0  # its reserved spaces are per channel at most
    raise TraceError(
        f"{tensor.name!r} ({kind}) has the shape {shape}, so its size is unknown. Give every dimension in "
        "the specs, the batch too, and fix other shapes with tf.ensure_shape."
    )
