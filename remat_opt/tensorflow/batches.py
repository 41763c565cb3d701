"""A planned training step for each shape of batch."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from remat_opt._support.jit import saving_memory
from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError, TraceError
from remat_opt.frontends.planner import Planner, carried_over
from remat_opt.tensorflow.executor import SealedFunction
from remat_opt.tensorflow.functions import GRADIENT, Traced, read, viewed
from remat_opt.tensorflow.process import counts_real_ram, has_room_for_numba, keep_heap_within, with_runtime
from remat_opt.tensorflow.shares import of_activations

_MANY_SHAPES = 10


class PlannedSteps:
    """Called like `step`. `largest` is the planned step of the batch that needs most."""

    def __init__(self, step: Callable[[Any], Any], planner: Planner) -> None:
        self.largest: SealedFunction | None = None
        # A step that is a tf.function would be a single operation, so its Python is traced instead.
        self._step = getattr(step, "python_function", step)
        self._autograph = self._step is not step
        self._planner = planner
        self._planned: dict[str, SealedFunction] = {}
        self._counts_runtime = self._counts_numba = False

    def __call__(self, batch: Any) -> Any:
        leaves = [_converted(leaf) for leaf in keras.tree.flatten(batch)]
        tensors = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]
        specs = [tf.TensorSpec(x.shape, x.dtype) if isinstance(x, tf.Tensor) else x for x in leaves]
        signature = keras.tree.pack_sequence_as(batch, specs)
        if (key := repr(signature)) not in self._planned:
            self._planned[key] = self._prepare(signature)
            keep_heap_within(self._planned[key].plan)
        return self._planned[key](*tensors)

    def _prepare(self, signature: Any) -> SealedFunction:
        leaves = keras.tree.flatten(signature)
        specs = [leaf for leaf in leaves if isinstance(leaf, tf.TensorSpec)]

        def train_step(*tensors: Any) -> Any:
            given = iter(tensors)
            filled = [next(given) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
            return self._step(keras.tree.pack_sequence_as(signature, filled))

        concrete = tf.function(train_step, autograph=self._autograph).get_concrete_function(*specs)
        traced = self._as_budgeted(read(concrete, lenient=True))
        _refuse_guessed_activations(traced)
        graph, plan = self._plan_for_process(traced.graph)
        planned = SealedFunction(replace(traced, graph=graph), plan, specs)
        if self.largest is None or planned.graph.base_peak > self.largest.graph.base_peak:
            self.largest = planned
        if len(self._planned) + 1 == _MANY_SHAPES:
            warnings.warn(
                f"The batches have had {_MANY_SHAPES} shapes, and each is traced and planned anew, which is "
                "slow. Pad them to a few lengths.",
                RuntimeWarning,
                stacklevel=2,
            )
        return planned

    def _as_budgeted(self, traced: Traced) -> Traced:
        """Bytes are planned on the exact graph, which leaves more room. A saved plan keeps its kind."""
        saved = self._planner.saved
        is_exact = self._planner.is_in_bytes if saved is None else saved.graph_name == traced.graph.name
        return traced if is_exact else replace(traced, graph=of_activations(traced.graph))

    def _plan_for_process(self, graph: Graph) -> tuple[Graph, Result]:
        """The graph that is planned counts the runtime too, if the budget is one for the whole process."""
        self._choose_what_counts(graph)
        if not self._counts_runtime:
            return graph, self._plan(graph)
        if not self._counts_numba:
            lean = with_runtime(graph, numba=False)
            with suppress(NoPlanError), saving_memory(True):
                return lean, self._plan(lean)
        whole = with_runtime(graph, numba=True)  # a hard budget needs the compiled search
        try:
            plan = self._plan(whole)
        except NoPlanError:
            if not self._planner.is_in_bytes:  # a share leaves the tensors the same room either way
                raise
        else:
            self._counts_numba = True
            return whole, plan
        plan = self._plan(graph)
        warnings.warn(
            f"The budget holds the tensors, but not the {format_bytes(whole.fixed_ram - graph.fixed_ram)} "
            "that TensorFlow and the planner take beside them, so the process may exceed it by that much. "
            "Raise the budget, or use a smaller batch.",
            RuntimeWarning,
            stacklevel=2,
        )
        return graph, plan

    def _choose_what_counts(self, graph: Graph) -> None:
        """A saved plan keeps its choice, and what one batch has counted stays for the others."""
        planner = self._planner
        if planner.saved is not None:
            if self.largest is None:
                self._counts_runtime = planner.saved.fingerprint != graph.fingerprint
                self._counts_numba = planner.saved.fingerprint == with_runtime(graph, numba=True).fingerprint
        elif planner.budget is not None:
            budget = graph.budget_bytes(planner.budget)
            self._counts_runtime |= counts_real_ram(budget)
            self._counts_numba |= has_room_for_numba(budget) or "method" in planner.options

    def _plan(self, graph: Graph) -> Result:
        planner = self._planner
        if self.largest is not None:
            # A smaller batch may use the room of a larger one, and often its schedule.
            earlier = self.largest.plan
            own = 0 if planner.budget is None else graph.budget_bytes(planner.budget)
            budget = max(own, earlier.budget or earlier.peak_ram or 0)
            is_reusable = budget < graph.base_peak <= self.largest.graph.base_peak
            if is_reusable and not planner.is_constrained and (plan := carried_over(earlier, graph, budget)):
                return plan
            planner = replace(planner, budget=budget, saved=None)
        try:
            return planner.plan(graph)
        except NoPlanError as error:
            raise NoPlanError(self._with_remedies(str(error), graph)) from None

    def _with_remedies(self, message: str, graph: Graph) -> str:
        if not self._planner.is_in_bytes:  # a share shrinks with the batch
            remedy = "Give a larger share: a shallow model has little to recompute."
            message = message.replace("A smaller batch needs less.", remedy)
        elif any(node.workspace and "Conv" in node.extra["op"] for node in graph.operations):
            message += (
                " A convolution's scratch space, up to 30 MiB on a CPU, does not shrink with the batch."
            )
        if any("PartitionedCall" in node.extra["op"] and node.backward for node in graph.operations):
            message += " A tf.function inside the model is one operation, so remove any such decorator."
        return message


def _refuse_guessed_activations(traced: Traced) -> None:
    """A wrong size does little harm in an optimizer or a metric, but an activation's decides the plan."""
    for name in map(str, traced.graph.order):
        for tensor in map(viewed, traced.concrete.graph.get_operation_by_name(name).inputs):
            if GRADIENT in name and tensor.dtype.is_floating and not tensor.shape.is_fully_defined():
                raise TraceError(
                    f"The size of {tensor.name!r} depends on the data, and a gradient reads it, so no plan "
                    "can keep a budget. Fix its shape with tf.ensure_shape, mask with tf.where in place of "
                    "selecting, or preprocess in the dataset."
                )


def _converted(leaf: Any) -> Any:
    """As a tf.function takes it: an array is a tensor, and any other Python value is part of the trace."""
    if isinstance(leaf, tf.experimental.Optional):  # how Keras sends None through a dataset
        return None
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        raise TraceError(
            f"The batch holds a {type(leaf).__name__}, whose size changes from step to step. Make it dense, "
            "with a set shape."
        )
    return tf.convert_to_tensor(leaf) if hasattr(leaf, "__array__") else leaf
