"""Running a TensorFlow function by a plan."""

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.tensorflow.functions import VIEWS, Traced, functions_in, owner, viewed
from remat_opt.tensorflow.process import keep_heap_within


class PlannedFunction:
    """Called like the function that it wraps. `plan` is the `Result` for `graph`."""

    def __init__(self, traced: Traced, plan: Result, specs: Sequence[Any]) -> None:
        self.plan = plan
        self.graph: Graph = traced.graph
        self._traced = traced
        self._specs = specs
        self._function = tf.function(self._rebuild, input_signature=specs, autograph=False)
        keep_heap_within(plan)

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
        return _Copier(self._traced.concrete.graph, arguments, is_sealed=False).follow(self.plan)


class SealedFunction:
    """A planned function that is only called eagerly, with a flat list of tensors, and never differentiated.

    TensorFlow's runtime then holds all that it needs. The graphs in Python, and those that Grappler would
    make, take hundreds of MiB for a model of common size.
    """

    def __init__(self, traced: Traced, plan: Result, specs: Sequence[Any]) -> None:
        self.plan = plan
        self.graph: Graph = traced.graph

        def planned_step(*arguments: Any) -> Any:
            return _Copier(traced.concrete.graph, arguments, is_sealed=True).follow(plan)

        concrete = tf.function(planned_step, autograph=False).get_concrete_function(*specs)
        self._type, self._captures = concrete.function_type, concrete.captured_inputs
        self._kept = [*traced.concrete.variables, *concrete.graph._functions.values()]

        runtime, definition = context.context(), concrete.function_def
        self._name = definition.signature.name = f"planned_step_{uuid.uuid4().hex}"
        runtime.add_function_def(definition)
        weakref.finalize(self, _remove, runtime, self._name).atexit = False

        config = tf.compat.v1.ConfigProto.FromString(runtime.function_call_options.config_proto_serialized)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._attributes = ("config_proto", config.SerializeToString(), "executor_type", "")

    def __call__(self, *arguments: Any) -> Any:
        count, inputs = len(self._type.flat_outputs), [*arguments, *self._captures]
        outputs = execute.execute(self._name, count, inputs, self._attributes, context.context())
        return self._type.pack_output(outputs or [])


def _remove(runtime: Any, name: str) -> None:
    if runtime.has_function(name):
        runtime.remove_function(name)


class _Copier:
    """Copies operations into the graph being traced, each waiting for the one before.

    That pins the order, and keeps TensorFlow from merging a rerun with the run that it repeats.
    """

    def __init__(self, source: Any, arguments: Any, *, is_sealed: bool) -> None:
        self._source, self._is_sealed = source, is_sealed
        self._target = tf.compat.v1.get_default_graph()
        given = tf.nest.flatten(arguments, expand_composites=True)
        given += map(self._target.capture, source.external_captures)
        self._latest = {tensor.name: value for tensor, value in zip(source.inputs, given, strict=True)}
        self._bundles: dict[tuple[str, ...], Any] = {}
        self._previous: list[Any] = []

    def follow(self, plan: Result) -> Any:
        source = self._source
        for action, node in plan.schedule or ():
            if action == "compute":  # TensorFlow frees a tensor by itself, after its last reader
                self._run(source.get_operation_by_name(node))
        outputs = iter([self._finished(tensor) for tensor in source.outputs])
        return tf.nest.map_structure(
            lambda x: None if x is None else next(outputs), source.structured_outputs, expand_composites=True
        )

    def _run(self, operation: Any) -> None:
        copy = self._copy(operation, self._previous)
        self._latest.update((old.name, new) for old, new in zip(operation.outputs, copy.outputs, strict=True))
        self._previous = [self._gate_after(copy)]

    def _finished(self, tensor: Any) -> Any:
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
        if tensor.op.type == "IdentityN":
            return self._bundled(tensor)
        if tensor.op.type in VIEWS:  # of the latest copy of what it views
            return self._copy(tensor.op, self._previous).outputs[0]
        if tensor.name not in self._latest:  # a constant
            self._latest[tensor.name] = self._copy(tensor.op, []).outputs[0]
        return self._latest[tensor.name]

    def _bundled(self, tensor: Any) -> Any:
        """An IdentityN carries a custom gradient, so it stays wherever a caller may differentiate.

        It waits for nothing but its inputs, or it would hold them all until one result is read.
        """
        bundle = tensor.op
        made = [x for x in map(viewed, bundle.inputs) if owner(x) is not None]
        if self._is_sealed or any(x.name not in self._latest for x in made):
            return self._value(bundle.inputs[tensor.value_index])
        key = (bundle.name, *(self._latest[x.name].name for x in made))
        if key not in self._bundles:
            previous, self._previous = self._previous, []
            self._bundles[key] = self._copy(bundle, [])
            self._previous = previous
        return self._bundles[key].outputs[tensor.value_index]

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
