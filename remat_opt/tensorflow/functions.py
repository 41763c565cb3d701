"""A TensorFlow function as a graph of operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from remat_opt.core.graph import Graph, Node
from remat_opt.core.graph.roofline import LAUNCH_SECONDS, estimate_seconds
from remat_opt.errors import TraceError
from remat_opt.tensorflow.kernels import flops, workspace

# Their result shares the buffer of their first input.
VIEWS = frozenset({"Bitcast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"})
_GIVEN = frozenset({"Const", "Placeholder"})
_CONTROL_FLOW = frozenset({"Case", "If", "StatelessCase", "StatelessIf", "StatelessWhile", "While"})
_SHAPE_BYTES = 64  # for a list of axes or dimensions, whose length is often not inferred


@dataclass(frozen=True)
class Traced:
    """A node's id is its operation's name, or for a further result, its tensor's."""

    concrete: Any
    graph: Graph


def from_function(fn: Callable[..., Any], *specs: Any) -> Graph:
    """The graph of a function that computes gradients, for arguments like `specs` (specs or tensors)."""
    return trace(fn, specs).graph


def trace(fn: Callable[..., Any], specs: Sequence[Any]) -> Traced:
    function = fn if hasattr(fn, "get_concrete_function") else tf.function(fn)
    try:
        concrete = function.get_concrete_function(*specs)
    except (TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[-300:]
        raise TraceError(
            f"The function cannot be traced ({cause}). Check that it runs on such arguments."
        ) from error
    source = concrete.graph
    outputs = {_owner(tensor) for tensor in source.outputs}
    nodes, edges, backward = [], [], set[object]()
    fixed_ram = sum(_bytes(variable) for variable in concrete.variables)
    for operation in _needed(source):
        if operation.type in _GIVEN:
            fixed_ram += _bytes(operation.outputs[0])
        elif operation.type not in VIEWS:
            reads = [owner for tensor in operation.inputs if (owner := _owner(tensor)) is not None]
            is_backward = "gradient_tape/" in operation.name or not backward.isdisjoint(reads)
            made = _nodes(operation, outputs, is_backward)
            backward.update(node.id for node in made if is_backward)
            nodes += made
            edges += [(tensor, operation.name) for tensor in reads]
    return Traced(concrete, Graph(nodes, edges, name=source.name, fixed_ram=fixed_ram, seconds_per_cost=1))


def _needed(source: Any) -> list[Any]:
    """The operations that the results and the side effects depend on, in order."""
    operations = source.get_operations()
    needed = {tensor.op for tensor in source.outputs} | {op for op in operations if op._is_stateful}
    for operation in reversed(operations):
        if operation in needed:
            needed.update(tensor.op for tensor in operation.inputs)
            if operation.type in _CONTROL_FLOW:
                raise TraceError(
                    f"The operation {operation.name!r} is control flow ({operation.type}), which has no set "
                    "schedule. Unroll the loop in Python, or use tf.where."
                )
    return [operation for operation in operations if operation in needed]


def _owner(tensor: Any) -> str | None:
    """The node whose buffer a tensor uses, or None for an argument or a constant."""
    while tensor.op.type in VIEWS:
        tensor = tensor.op.inputs[0]
    if tensor.op.type in _GIVEN:
        return None
    return tensor.name if tensor.value_index else tensor.op.name


def _nodes(operation: Any, outputs: set[str | None], backward: bool) -> list[Node]:
    # A variable is read without a copy.
    makes_nothing = operation.type == "ReadVariableOp" or not operation.outputs
    sizes = [0] if makes_nothing else [_bytes(tensor) for tensor in operation.outputs]
    moved = sum(sizes) + sum(map(_bytes, operation.inputs))
    first = Node(
        operation.name,
        LAUNCH_SECONDS + estimate_seconds(flops(operation), moved),
        sizes[0],
        workspace=workspace(operation),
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
