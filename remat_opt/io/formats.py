"""Reading a graph in any format, which the content decides, and writing one."""

import gzip
from collections.abc import Mapping
from pathlib import Path

from remat_opt._support.files import PathLike, replacing
from remat_opt._support.reading import Unreadable, decode, read_bytes
from remat_opt.core.graph import Graph
from remat_opt.errors import GraphError, OptionError
from remat_opt.io import graphml, node_link, table
from remat_opt.io.names import Names


def read_graph(
    path: PathLike,
    *,
    attributes: Mapping[str, str] | None = None,
    decimal: str | None = None,
    fixed_ram: int | None = None,
    seconds_per_cost: float | None = None,
) -> Graph:
    """Read node-link JSON, GraphML, or a node table as CSV or TSV; any of them may be gzipped.

    attributes: the file's own names for node attributes, as in {"cost_cpu": "time"}.
    decimal: a table's decimal mark, "." or ",", where its numbers do not show it.
    fixed_ram: bytes, in place of the file's own; a table has none.
    seconds_per_cost: the length of one unit of the costs, in place of the file's own.
    """
    if decimal not in (None, ".", ","):
        raise OptionError(f"decimal is {decimal!r}. Give '.' or ','.")
    names = Names(attributes or {})
    try:
        text = decode(read_bytes(path))
        opening, name = text.lstrip()[:1], Path(path).name.lower().removesuffix(".gz")
        if name.endswith((".csv", ".tsv")) or not (opening in "{[<" or name.endswith(".json")):
            records, edges, shared = table.parse(text, names, decimal)
            shared["name"] = Path(path).name.partition(".")[0]
        else:
            records, edges, shared = graphml.parse(text) if opening == "<" else node_link.parse(text)
            records = [names.standardise(record) for record in records]
        given = {"fixed_ram": fixed_ram, "seconds_per_cost": seconds_per_cost}
        return Graph._from_records(records, edges, shared | {k: v for k, v in given.items() if v is not None})
    except (GraphError, Unreadable) as error:
        raise GraphError(f"{path}: {error}") from None


def write_graph(graph: Graph, path: PathLike) -> None:
    """Write node-link JSON that networkx reads too, whole or not at all; gzipped if `path` ends in .gz."""
    name = Path(path).name.lower()
    if name.removesuffix(".gz").endswith((".csv", ".tsv", ".graphml")):
        raise OptionError(f"Graphs are written as JSON, not as {name}. End the name in .json.")
    data = f"{node_link.dumps(graph)}\n".encode()
    with replacing(path) as scratch:
        scratch.write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)
