"""From an ONNX file to a graph, step by step."""

from collections.abc import Mapping
from pathlib import Path

from remat_opt._support.files import PathLike
from remat_opt.core.graph import Graph
from remat_opt.errors import OptionError
from remat_opt.io.onnx.backward import add_backward_pass
from remat_opt.io.onnx.dimensions import Dimensions
from remat_opt.io.onnx.forward import ForwardPass
from remat_opt.io.onnx.loading import load
from remat_opt.io.onnx.rebatching import at_batch
from remat_opt.io.onnx.shapes import Shapes


def read_model(
    path: PathLike, training: bool, batch_size: int | None, dimensions: Mapping[str, int] | None
) -> Graph:
    if training not in (True, False):
        raise OptionError(f"training is {training!r}. Give True or False.")
    model = load(path)
    sizes = Dimensions(model, batch_size, {} if dimensions is None else dimensions)
    tensors = Shapes(model, sizes.inputs(), sizes).infer()
    sizes.require_all_used()
    if batch_size is not None and not sizes.has_open_batch:
        tensors = at_batch(model, tensors, sizes, batch_size)
    forward = ForwardPass(model, tensors, training)
    if training:
        add_backward_pass(forward)
    return forward.draft.graph(Path(Path(path).name.removesuffix(".gz")).stem)
