"""From an ONNX file to a graph, step by step."""

from collections.abc import Iterable, Mapping
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt.core.graph import Graph
from remat_opt.errors import OptionError
from remat_opt.io.onnx.backward import add_backward_pass
from remat_opt.io.onnx.dimensions import Dimensions
from remat_opt.io.onnx.forward import ForwardPass
from remat_opt.io.onnx.loading import load
from remat_opt.io.onnx.model import Model, Tensors
from remat_opt.io.onnx.rebatching import at_batch
from remat_opt.io.onnx.shapes import Shapes
from remat_opt.io.onnx.values import Unknown, Values
from remat_opt.io.program import Source


def read_model(
    path: PathLike,
    training: bool,
    batch_size: int | None,
    dimensions: Mapping[str, int] | None,
    weights_in_flash: bool,
    overrides: Mapping[str, Any],
) -> Graph:
    if training not in (True, False):
        raise OptionError(f"training is {training!r}. Give True or False.")
    if training and weights_in_flash:
        raise OptionError(
            "Training changes the weights, so they cannot stay in flash. Leave out one of the two."
        )
    model = load(path)
    forward = ForwardPass(model, _tensors(model, batch_size, dimensions), training)
    if training:
        add_backward_pass(forward)
    draft, as_quantised = forward.draft, forward.groups.as_quantised
    draft.fixed_ram += 0 if weights_in_flash else forward.constant_bytes
    options = {
        "batch_size": batch_size and int(batch_size),
        "dimensions": {name: int(size) for name, size in (dimensions or {}).items()},
    }
    program = draft.program(
        Source("ONNX", model.digest, options, model.opset),
        forward.describe,
        map(as_quantised, model.inputs),
        () if training else map(as_quantised, model.outputs),
    )
    return draft.graph(path, program, overrides)


def read_constants(path: PathLike, source: Source, names: Iterable[str]) -> dict[str, bytes] | str:
    """Their bytes, or else why they cannot be had."""
    model = load(path)
    values = Values(model, _tensors(model, **source.options))
    try:
        return {name: values.as_bytes(name) for name in names}
    except Unknown as cause:
        return f"they depend on {cause}"


def _tensors(model: Model, batch_size: int | None, dimensions: Mapping[str, int] | None) -> Tensors:
    sizes = Dimensions(model, batch_size, {} if dimensions is None else dimensions)
    tensors = Shapes(model, sizes.inputs(), sizes).infer()
    sizes.require_all_used()
    if batch_size is not None and not sizes.has_open_batch:
        return at_batch(model, tensors, sizes, batch_size)
    return tensors
