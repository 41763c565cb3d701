"""The dataflow graph."""

from remat_opt.core.graph.arrays import Bools, Floats, GraphArrays, Ints
from remat_opt.core.graph.graph import Graph, numbered
from remat_opt.core.graph.indexed import IndexedGraph
from remat_opt.core.graph.node import Node, NodeId

__all__ = ["Bools", "Floats", "Graph", "GraphArrays", "IndexedGraph", "Ints", "Node", "NodeId", "numbered"]
