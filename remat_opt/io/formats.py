"""Reading a graph in any format, which the content decides, and writing one."""

import gzip
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from remat_opt._support.files import PathLike, replacing, require_writable
from remat_opt._support.reading import Unreadable, decode, read_bytes
from remat_opt._support.units import require_number
from remat_opt.core.graph import Graph
from remat_opt.errors import GraphError, OptionError
from remat_opt.io import graphml, node_link, table
from remat_opt.io.gathering import gathered, refuse_summary_rows
from remat_opt.io.names import Names, Parsed

_ONNX_START = b"\x08"  # the tag of a model's first field, and in text a backspace
_OTHER_FORMATS = {  # by how they begin
    rb"\x89HDF\r\n": "an HDF5 file, such as a Keras model",
    rb"\s*HloModule ": "an XLA HLO dump",
    rb"\s*(#loc|module (@|attributes|\{))": "an MLIR module, such as StableHLO",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive, a workbook, or a PyTorch or Keras model",
}


def read_graph(
    path: PathLike,
    *,
    attributes: Mapping[str, str] | None = None,
    extras: Iterable[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
    fixed_ram: int | None = None,
    seconds_per_cost: float | None = None,
    training: bool = False,
    batch_size: int | None = None,
    dimensions: Mapping[str, int] | None = None,
    weights_in_flash: bool | None = None,
) -> Graph:
    """Read node-link JSON, GraphML, a node table (CSV, TSV), or a model (ONNX, TFLite), gzipped or not.

    attributes: the file's own names for node attributes, as in {"cost_cpu": "time"}.
    extras: attributes to keep unused, although they look as if they counted.
    decimal: a table's decimal mark, "." or ",", where its numbers do not show it.
    encoding: the text's, where it cannot be told.
    fixed_ram: bytes, in place of the file's own.
    seconds_per_cost: the length of one unit of the costs, in place of the file's own.
    training: add a backward pass to an ONNX model.
    batch_size: the size of an ONNX model's batch axis, whether that is open or fixed.
    dimensions: the sizes of its other open axes, as in {"sequence": 128}.
    weights_in_flash: whether a model's weights lie outside the budget. By default, a TFLite model's do.
    """
    if weights_in_flash not in (None, True, False):
        raise OptionError(f"weights_in_flash is {weights_in_flash!r}. Give True or False.")
    if isinstance(path, str) and path.startswith("example:"):
        raise OptionError(f"{path} is built in, and no file. Call examples.load({path.partition(':')[2]!r}).")
    require_number("seconds_per_cost", seconds_per_cost, least=1e-30)
    if decimal not in (None, ".", ","):
        raise OptionError(f"decimal is {decimal!r}. Give '.' or ','.")
    overrides = {"fixed_ram": fixed_ram, "seconds_per_cost": seconds_per_cost}
    given: dict[str, Any] = {name: value for name, value in overrides.items() if value is not None}
    extras = {extras} if isinstance(extras, str) else set(extras)
    try:
        if os.path.isfile(os.path.join(path, "saved_model.pb")):
            raise GraphError("It is a SavedModel, which is not read. Convert it to TFLite or ONNX.")
        for name in (name for signature, name in _OTHER_FORMATS.items() if re.match(signature, _start(path))):
            raise GraphError(
                f"It is {name}, which is not read. Export a model as ONNX or TFLite, or a table as CSV."
            )
        if (kind := _model_format(path)) != "ONNX":
            unfit = {"training": training, "batch_size": batch_size is not None, "dimensions": dimensions}
            _refuse(unfit, f"is for ONNX models, and {path} is not one")
        if kind is None:
            text = decode(read_bytes(path), encoding)
            _refuse({"weights_in_flash": weights_in_flash}, f"is for models, and {path} is a graph")
            records, edges, shared = _parse(text, Path(path).name, attributes or {}, extras, decimal, given)
            return Graph._from_records(records, edges, shared | given)
        _refuse(
            {"attributes": attributes, "extras": extras, "decimal": decimal, "encoding": encoding},
            f"is for text files, and {path} is {'an' if kind == 'ONNX' else 'a'} {kind} model",
        )
        if kind == "TFLite":
            from remat_opt.io import tflite

            return tflite.read_model(path, weights_in_flash is not False, given)
        from remat_opt.io import onnx

        return onnx.read_model(path, training, batch_size, dimensions, bool(weights_in_flash), given)
    except (GraphError, Unreadable) as error:
        raise GraphError(f"{path}: {error}") from None


def files_named_in(path: PathLike) -> set[Path]:
    """The external data of an ONNX model. Nothing for any other file, or for one that will be refused."""
    if _model_format(path) == "ONNX" and Path(path).is_file():
        from remat_opt.io.onnx import external_files

        with suppress(GraphError, Unreadable):
            return external_files(path)
    return set()


def _model_format(path: PathLike) -> str | None:
    name, start = Path(path).name.lower().removesuffix(".gz"), _start(path)
    if start[4:8] == b"TFL3" or (name.endswith(".tflite") and start[:1] != _ONNX_START):
        return "TFLite"
    return "ONNX" if name.endswith(".onnx") or start[:1] == _ONNX_START else None


def _start(path: PathLike) -> bytes:
    with suppress(OSError, ValueError):  # reading it reports why
        if Path(path).is_file():  # a pipe cannot be read twice
            with Path(path).open("rb") as file:
                return file.read(100)
    return b""


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for name in filter(options.get, options):
        raise OptionError(f"{name}= (--{name.replace('_', '-').removesuffix('s')}) {reason}. Leave it out.")


def _parse(
    text: str,
    file_name: str,
    attributes: Mapping[str, str],
    extras: set[str],
    decimal: str | None,
    given: Mapping[str, Any],
) -> Parsed:
    opening, name = text.lstrip()[:1], file_name.lower().removesuffix(".gz")
    is_table = name.endswith((".csv", ".tsv")) or not (opening in "{[<" or name.endswith(".json"))
    has_rows = is_table or opening == "["  # a list of nodes is a table too, as pandas writes one in JSON
    names = Names(attributes, extras, table.SHORT_NAMES if has_rows else {})
    if is_table:
        parsed: Parsed = table.parse(text, names, decimal, given), [], {"name": file_name.partition(".")[0]}
    elif opening == "<":
        parsed = graphml.parse(text)
    else:
        parsed, lists_edges = node_link.parse(text, extras)
        if not lists_edges and not any("inputs" in map(names.attribute, node) for node in parsed[0]):
            raise GraphError('It has no list of "edges" or "links", and no node has "inputs". Add either.')
    records, edges, shared = gathered(*names.standardise(*parsed))
    if has_rows:
        refuse_summary_rows(records, edges)
    return records, edges, shared


def require_graph_path(path: PathLike) -> None:
    """Fail now, rather than after long work, if a graph cannot be written there."""
    name = Path(path).name.lower()
    if name.removesuffix(".gz").endswith((".csv", ".tsv", ".graphml", ".onnx", ".tflite")):
        raise OptionError(f"Graphs are written as JSON, not as {name}. End the name in .json.")
    require_writable(path)


def write_graph(graph: Graph, path: PathLike) -> None:
    """Write node-link JSON that networkx reads too, whole or not at all; gzipped if `path` ends in .gz."""
    require_graph_path(path)
    data = f"{node_link.dumps(graph)}\n".encode()
    with replacing(path) as scratch:
        scratch.write_bytes(gzip.compress(data, mtime=0) if Path(path).suffix.lower() == ".gz" else data)
