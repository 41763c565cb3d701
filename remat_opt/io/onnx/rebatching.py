"""The shapes of a model that was exported at a fixed batch, at another batch."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from remat_opt.errors import GraphError, OptionError
from remat_opt.io.onnx.dimensions import Dimensions
from remat_opt.io.onnx.model import Model, Operation, Tensor, Tensors
from remat_opt.io.onnx.operators import SHAPE_READERS, may_reduce_batch
from remat_opt.io.onnx.shapes import Shapes


def at_batch(model: Model, before: Tensors, dimensions: Dimensions, batch: int) -> Tensors:
    """Infer again with each input's first axis changed, and check that all else grows in step."""
    batched = {name: before[name] for name in model.inputs if before[name].shape}
    sizes = {tensor.shape[0] for tensor in batched.values()}
    if len(sizes) != 1:
        raise OptionError(
            f"batch_size cannot be set: the inputs' first axes are {sorted(sizes)}, not one size. "
            "Export the model with a dynamic batch axis."
        )
    (old,) = sizes
    if old == batch:
        return before
    inputs = {name: before[name] for name in model.inputs}
    inputs |= {name: replace(x, shape=(batch, *x.shape[1:])) for name, x in batched.items()}
    shapes = Shapes(model, inputs, dimensions)
    after = shapes.tensors
    for operation in model.operations:
        results = _results(operation, shapes, before, old)
        has_grown = operation.kind not in SHAPE_READERS and any(
            after[x] != before[x] for x in operation.reads
        )
        if results is None or not all(
            tensor.count * old == before[name].count * batch
            or (tensor == before[name] and (not has_grown or may_reduce_batch(operation, name)))
            for name, tensor in results.items()
        ):
            raise OptionError(
                f"The model's batch is fixed at {old}, and node {operation} does not follow a change to "
                f"{batch}. Export the model at that batch, or with a dynamic batch axis."
            )
        after.update(results)
    return after


def _results(operation: Operation, shapes: Shapes, before: Tensors, old_batch: int) -> Tensors | None:
    try:
        results = shapes.results_of(operation)
    except GraphError:
        results = None
    if operation.kind != "Reshape":
        return results
    # Exporters write the batch into a Reshape's target, as in [1, 2048] or [1, -1].
    source, target = operation.inputs[0], operation.outputs[0]
    old, new, made = before[source], shapes.tensors[source], before[target]
    leads = old.shape[:1] == made.shape[:1] != new.shape[:1]
    if old != new and (results is None or leads):
        moved = _with_batch_moved(old, new, made, old_batch)
        return None if moved is None else {target: moved}
    return results


def _with_batch_moved(old: Tensor, new: Tensor, made: Tensor, old_batch: int) -> Tensor | None:
    """Scale an axis of `made` that lies, in row-major order, where the changed axis of `old` does."""
    if not old.count or len(old.shape) != len(new.shape):
        return None
    changed = next(axis for axis, size in enumerate(old.shape) if size != new.shape[axis])
    start, stop = math.prod(old.shape[:changed]), math.prod(old.shape[: changed + 1])
    spans = list(pairwise(accumulate(made.shape, mul, initial=1)))
    exact = [i for i, (a, b) in enumerate(spans) if start <= a and b <= stop and made.shape[i] == old_batch]
    merged = [i for i, (_, b) in enumerate(spans) if b > start]
    if not (axes := exact or merged):
        return None
    shape = list(made.shape)
    shape[axes[0]] = shape[axes[0]] * new.count // old.count
    return replace(made, shape=tuple(shape))
