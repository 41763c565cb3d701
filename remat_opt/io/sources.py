"""The forms in which users hand over a graph."""

import os
from typing import TYPE_CHECKING, TypeAlias

from remat_opt import examples
from remat_opt._support.files import PathLike
from remat_opt._support.signals import raising_signals
from remat_opt.core.graph import Graph
from remat_opt.errors import GraphError
from remat_opt.io import read_graph

if TYPE_CHECKING:
    import networkx as nx

GraphSource: TypeAlias = "Graph | nx.DiGraph | PathLike"


def as_graph(source: GraphSource) -> Graph:
    """From a `Graph`, a networkx graph, a path or `example:NAME`."""
    if isinstance(source, Graph):
        return source
    with raising_signals():
        return _loaded(source)


def _loaded(source: "nx.DiGraph | PathLike") -> Graph:
    if isinstance(source, str) and source.startswith("example:"):
        return examples.load(source.removeprefix("example:"))
    if isinstance(source, str | os.PathLike):
        return read_graph(source)
    if hasattr(source, "is_directed"):
        return Graph.from_networkx(source)
    raise GraphError(f"A {type(source).__name__} is not a graph. Give a Graph, a networkx DiGraph or a path.")
