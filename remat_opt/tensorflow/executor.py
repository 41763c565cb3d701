"""Running a TensorFlow function by a plan."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.tensorflow.functions import VIEWS, Traced, functions_in


class PlannedFunction:
    """Called like the function that it wraps. `plan` is the `Result` for `graph`."""

    def __init__(self, traced: Traced, plan: Result, specs: Sequence[Any]) -> None:
        self.plan = plan
        self.graph: Graph = traced.graph
        self._traced = traced
        self._specs = specs
        self._function = tf.function(self._rebuild, input_signature=specs, autograph=False)

    def __call__(self, *arguments: Any) -> Any:
        if not tf.executing_eagerly():
            arguments = self._checked(arguments)
        return (
            self._function.get_concrete_function()(*arguments)
            if tf.config.functions_run_eagerly()
            else self._function(*arguments)
        )

    def _checked(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """A caller's graph may leave dimensions open, and TensorFlow then lets any size through."""
        given, specs = (tf.nest.flatten(x) for x in (arguments, self._specs))
        if len(given) != len(specs):
            return tuple(arguments)  # the call says what is wrong
        checked = [
            tf.ensure_shape(x, spec.shape)
            if isinstance(x, tf.Tensor) and not x.shape.is_fully_defined()
            else x
            for x, spec in zip(given, specs, strict=True)
        ]
        return tuple(tf.nest.pack_sequence_as(arguments, checked))

    def _rebuild(self, *arguments: Any) -> Any:
        source = self._traced.concrete.graph
        copier = _Copier(source, tf.nest.flatten(arguments, expand_composites=True))
        for action, node in self.plan.schedule or ():
            if action == "compute":  # TensorFlow frees a tensor by itself, after its last reader
                copier.run(source.get_operation_by_name(node))
        outputs = iter([copier.finished(tensor) for tensor in source.outputs])
        return tf.nest.map_structure(
            lambda x: None if x is None else next(outputs), source.structured_outputs, expand_composites=True
        )


class _Copier:
    """Copies operations into the graph being traced, each waiting for the one before.

    That pins the order, and keeps Grappler from merging a rerun with the run that it repeats.
    """

    def __init__(self, source: Any, arguments: list[Any]) -> None:
        self._target = tf.compat.v1.get_default_graph()
        given = [*arguments, *map(self._target.capture, source.external_captures)]
        self._latest = {tensor.name: value for tensor, value in zip(source.inputs, given, strict=True)}
        self._previous: list[Any] = []

    def run(self, operation: Any) -> None:
        copy = self._copy(operation, self._previous)
        self._latest.update((old.name, new) for old, new in zip(operation.outputs, copy.outputs, strict=True))
        self._previous = [self._gate_after(copy)]

    def finished(self, tensor: Any) -> Any:
        with tf.control_dependencies(self._previous):
            return tf.identity(self._value(tensor))

    def _gate_after(self, operation: Any) -> Any:
        """Something to wait for that Grappler keeps: it prunes a NoOp, and a wait that the data implies.

        oneDNN would then fuse operations with the same waits, even across others, which makes a cycle.
        """
        with tf.control_dependencies([operation]):
            gate = tf.constant(0, name="gate").op
        gate._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
        return gate

    def _value(self, tensor: Any) -> Any:
        if tensor.op.type in VIEWS:  # of the latest copy of what it views
            return self._copy(tensor.op, self._previous).outputs[0]
        if tensor.name not in self._latest:  # a constant
            self._latest[tensor.name] = self._copy(tensor.op, []).outputs[0]
        return self._latest[tensor.name]

    def _copy(self, operation: Any, after: list[Any]) -> Any:
        inputs, attributes = [self._value(x) for x in operation.inputs], dict(operation.node_def.attr)
        for function in functions_in(operation):
            self._target._add_function_recursive(function)
        with tf.control_dependencies(after), tf.device(operation.device or None):
            dtypes = [tensor.dtype for tensor in operation.outputs]
            copy = self._target._create_op_internal(
                operation.type, inputs, dtypes, name=operation.name, attrs=attributes
            )
        for old, new in zip(operation.outputs, copy.outputs, strict=True):
            new.set_shape(old.shape)
        return copy
