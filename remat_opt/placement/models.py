"""What a placement's files take from the model that its graph was read from."""

import warnings
from collections import Counter
from collections.abc import Iterable

from remat_opt._support.files import PathLike
from remat_opt.core.graph import numbered
from remat_opt.core.schedule import COMPUTE, FREE
from remat_opt.errors import FileError, OptionError, PlanError
from remat_opt.io.program import MICRO_ALIGNMENT, Program, read_source
from remat_opt.placement.calls import blocks_of
from remat_opt.placement.layout import Layout

_MOST_WEIGHTS = 16 * 2**20  # bytes in a header, where each takes up to five characters


def weights_for_header(layout: Layout, program: Program, model: PathLike | None) -> dict[str, bytes] | None:
    """None where the header can only name them. The user is told, unless no model was at hand."""
    names, size = blocks_of(program, "weights")
    path = model or layout.graph._model_path
    if not names or path is None:
        return None if names else {}
    try:
        data = read_source(program.source, path)
    except (FileError, OptionError):
        if model is not None:
            raise
        found: dict[str, bytes] | str = f"{path} has gone or changed since it was read"
    else:
        found = (
            _read_constants(program, path, data, names) if size <= _MOST_WEIGHTS else "they take over 16 MiB"
        )
    if isinstance(found, str):
        warnings.warn(f"The header names the weights but does not hold them: {found}.", stacklevel=4)
        return None
    return found


def _read_constants(
    program: Program, path: PathLike, data: bytes, names: Iterable[str]
) -> dict[str, bytes] | str:
    if program.source.format == "TFLite":
        from remat_opt.io import tflite

        return tflite.read_constants(data, names)
    from remat_opt.io import onnx

    return onnx.read_constants(path, program.source, names)


def require_tflite(program: Program | None) -> Program:
    if program is None or program.source.format != "TFLite":
        raise OptionError(
            "Only a graph that was read from a .tflite model can be written as one. Write a C header (.h), "
            "or convert the model to TFLite and plan that."
        )
    return program


def planned_tflite(layout: Layout, program: Program | None, model: PathLike | None) -> bytes:
    """The model, with the layout as its offline memory plan."""
    source, ids = require_tflite(program).source, numbered(layout.graph).ids
    if (path := model or layout.graph._model_path) is None:
        raise OptionError(
            "A graph file does not hold the weights. "
            "Give the model that the graph was read from (model=, --model)."
        )
    if layout.alignment < MICRO_ALIGNMENT:
        raise OptionError(
            f"TFLite Micro needs an alignment of {MICRO_ALIGNMENT}, and this has {layout.alignment}. "
            "Place again, and leave the alignment out."
        )
    steps = list(layout.steps())
    runs = Counter(str(ids[step.tensor]) for step in steps if step.action == COMPUTE)
    pages = any(step.action not in (COMPUTE, FREE) for step in steps)
    if pages or runs.total() > len(runs):
        what = "pages" if pages else f"reruns {runs.most_common(1)[0][0]!r}"
        raise PlanError(
            f"The plan {what}, and TFLite Micro can only run each operator once, in RAM. Give place no "
            "plan, to get the least arena that it can follow, or write a C header, which holds any plan."
        )
    from remat_opt.io.tflite import with_offline_plan

    offsets = {str(ids[tensor]): offset for step in steps for tensor, offset in step.results}
    return with_offline_plan(read_source(source, path), list(runs), offsets)
