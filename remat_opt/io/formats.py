"""Reading a graph in any format, which the content decides, and writing one."""

import gzip
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from remat_opt._support.files import PathLike, replacing, require_writable
from remat_opt._support.reading import Unreadable, decode, read_bytes
from remat_opt._support.units import require_number
from remat_opt.core.graph import Graph
from remat_opt.errors import GraphError, OptionError
from remat_opt.io import graphml, node_link, table
from remat_opt.io.gathering import gathered, warn_of_stray_unit
from remat_opt.io.names import Names, Parsed

_ONNX_START = b"\x08"  # the tag of a model's first field, and in text a backspace


def read_graph(
    path: PathLike,
    *,
    attributes: Mapping[str, str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    fixed_ram: int | None = None,
    seconds_per_cost: float | None = None,
    training: bool = False,
    batch_size: int | None = None,
    dimensions: Mapping[str, int] | None = None,
) -> Graph:
    """Read node-link JSON, GraphML, a node table as CSV or TSV, or an ONNX model; any may be gzipped.

    attributes: the file's own names for node attributes, as in {"cost_cpu": "time"}.
    decimal: a table's decimal mark, "." or ",", where its numbers do not show it.
    encoding: the text's, where it is not Unicode or Windows-1252 and XML does not declare it.
    fixed_ram: bytes, in place of the file's own.
    seconds_per_cost: the length of one unit of the costs, in place of the file's own.
    training: add a backward pass to an ONNX model.
    batch_size: the size of an ONNX model's batch axis, whether that is open or fixed.
    dimensions: the sizes of its other open axes, as in {"sequence": 128}.
    """
    require_number("seconds_per_cost", seconds_per_cost, least=1e-30)
    overrides = {"fixed_ram": fixed_ram, "seconds_per_cost": seconds_per_cost}
    given: dict[str, Any] = {name: value for name, value in overrides.items() if value is not None}
    try:
        if not _is_onnx(path):
            data = read_bytes(path)
            options = {
                "training": training or None,
                "batch_size": batch_size,
                "dimensions": dimensions or None,
            }
            _refuse(options, f"is for ONNX models, and {path} is not one")
            return _read_text(data, Path(path).name, attributes or {}, decimal, encoding, given)
        _refuse(
            {"attributes": attributes or None, "decimal": decimal, "encoding": encoding},
            f"is for text files, and {path} is an ONNX model",
        )
        from remat_opt.io.onnx import read_model

        graph = read_model(path, training, batch_size, dimensions)
        return Graph(graph.nodes, graph.edges, **graph._attributes() | given) if given else graph
    except (GraphError, Unreadable) as error:
        raise GraphError(f"{path}: {error}") from None


def _is_onnx(path: PathLike) -> bool:
    if Path(path).name.lower().removesuffix(".gz").endswith(".onnx"):
        return True
    with suppress(OSError, ValueError):  # reading it reports why
        if Path(path).is_file():  # a pipe cannot be read twice
            with Path(path).open("rb") as file:
                return file.read(1) == _ONNX_START
    return False


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            flag = name.replace("_", "-").removesuffix("s")
            raise OptionError(f"{name}= (--{flag}) {reason}. Leave it out.")


def _read_text(
    data: bytes,
    file_name: str,
    attributes: Mapping[str, str],
    decimal: str | None,
    encoding: str | None,
    given: dict[str, Any],
) -> Graph:
    if decimal not in (None, ".", ","):
        raise OptionError(f"decimal is {decimal!r}. Give '.' or ','.")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise OptionError(f"Unknown encoding {encoding!r}. Give one of Python's, such as 'cp1250'.") from None
    text = decode(data, encoding or graphml.declared_encoding(data))
    records, edges, shared = _parse(text, file_name, attributes, decimal)
    return Graph._from_records(records, edges, shared | given)


def _parse(text: str, file_name: str, attributes: Mapping[str, str], decimal: str | None) -> Parsed:
    opening, name = text.lstrip()[:1], file_name.lower().removesuffix(".gz")
    is_table = name.endswith((".csv", ".tsv")) or not (opening in "{[<" or name.endswith(".json"))
    # A list of nodes is a table too, as pandas writes one in JSON.
    names = Names(attributes, table.SHORT_NAMES if is_table or opening == "[" else None)
    if is_table:
        records, edges, _ = table.parse(text, names, decimal)
        shared = {"name": file_name.partition(".")[0]}
    elif opening == "<":
        records, edges, shared = graphml.parse(text, names)
    else:
        (records, edges, shared), is_our_own = node_link.parse(text)
        if is_our_own and not attributes:  # what it keeps beside our names was not ours when it was saved
            return [names.in_our_case(record) for record in records], edges, shared
    warn_of_stray_unit(records, shared)
    records, shared = names.standardise(records, shared)
    return gathered(records, edges, shared)


def require_graph_path(path: PathLike) -> None:
    """Fail now, rather than after long work, if a graph cannot be written there."""
    name = Path(path).name.lower()
    if name.removesuffix(".gz").endswith((".csv", ".tsv", ".graphml", ".onnx")):
        raise OptionError(f"Graphs are written as JSON, not as {name}. End the name in .json.")
    require_writable(path)


def write_graph(graph: Graph, path: PathLike) -> None:
    """Write node-link JSON that networkx reads too, whole or not at all; gzipped if `path` ends in .gz."""
    require_graph_path(path)
    data = f"{node_link.dumps(graph)}\n".encode()
    with replacing(path) as scratch:
        scratch.write_bytes(gzip.compress(data, mtime=0) if Path(path).suffix.lower() == ".gz" else data)
