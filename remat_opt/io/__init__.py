"""Graph files."""

from remat_opt.io.node_link import read_graph, write_graph

__all__ = ["read_graph", "write_graph"]
