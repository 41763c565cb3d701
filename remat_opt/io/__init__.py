"""Graph files."""

from remat_opt.io.formats import read_graph, write_graph

__all__ = ["read_graph", "write_graph"]
