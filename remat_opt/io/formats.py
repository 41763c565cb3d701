"""Reading a graph in any format, which the content decides, and writing one."""

import gzip
from collections.abc import Mapping
from pathlib import Path

from remat_opt._support.files import PathLike, replacing, require_writable
from remat_opt._support.reading import Unreadable, decode, read_bytes
from remat_opt.core.graph import Graph
from remat_opt.errors import GraphError, OptionError
from remat_opt.io import graphml, node_link, table
from remat_opt.io.gathering import gathered
from remat_opt.io.names import Names, Parsed


def read_graph(
    path: PathLike,
    *,
    attributes: Mapping[str, str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    fixed_ram: int | None = None,
    seconds_per_cost: float | None = None,
) -> Graph:
    """Read node-link JSON, GraphML, or a node table as CSV or TSV; any of them may be gzipped.

    attributes: the file's own names for node attributes, as in {"cost_cpu": "time"}.
    decimal: a table's decimal mark, "." or ",", where its numbers do not show it.
    encoding: the text's, where it is not Unicode or Windows-1252 and XML does not declare it.
    fixed_ram: bytes, in place of the file's own.
    seconds_per_cost: the length of one unit of the costs, in place of the file's own.
    """
    if decimal not in (None, ".", ","):
        raise OptionError(f"decimal is {decimal!r}. Give '.' or ','.")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise OptionError(f"Unknown encoding {encoding!r}. Give one of Python's, such as 'cp1250'.") from None
    try:
        data = read_bytes(path)
        text = decode(data, encoding or graphml.declared_encoding(data))
        records, edges, shared = _parse(text, Path(path).name, attributes or {}, decimal)
        given = {"fixed_ram": fixed_ram, "seconds_per_cost": seconds_per_cost}
        return Graph._from_records(records, edges, shared | {k: v for k, v in given.items() if v is not None})
    except (GraphError, Unreadable) as error:
        raise GraphError(f"{path}: {error}") from None


def _parse(text: str, file_name: str, attributes: Mapping[str, str], decimal: str | None) -> Parsed:
    opening, name = text.lstrip()[:1], file_name.lower().removesuffix(".gz")
    is_table = name.endswith((".csv", ".tsv")) or not (opening in "{[<" or name.endswith(".json"))
    names = Names(attributes, table.SHORT_NAMES if is_table else None)
    if is_table:
        records, edges, _ = table.parse(text, names, decimal)
        shared = {"name": file_name.partition(".")[0]}
    elif opening == "<":
        records, edges, shared = graphml.parse(text, names)
    else:
        (records, edges, shared), is_our_own = node_link.parse(text)
        if is_our_own and not attributes:  # what it keeps beside our names was not ours when it was saved
            return [names.in_our_case(record) for record in records], edges, shared
    records, shared = names.standardise(records, shared)
    return gathered(records, edges, shared)


def require_graph_path(path: PathLike) -> None:
    """Fail now, rather than after long work, if a graph cannot be written there."""
    name = Path(path).name.lower()
    if name.removesuffix(".gz").endswith((".csv", ".tsv", ".graphml")):
        raise OptionError(f"Graphs are written as JSON, not as {name}. End the name in .json.")
    require_writable(path)


def write_graph(graph: Graph, path: PathLike) -> None:
    """Write node-link JSON that networkx reads too, whole or not at all; gzipped if `path` ends in .gz."""
    require_graph_path(path)
    data = f"{node_link.dumps(graph)}\n".encode()
    with replacing(path) as scratch:
        scratch.write_bytes(gzip.compress(data, mtime=0) if Path(path).suffix.lower() == ".gz" else data)
