"""The dataflow graph."""

from remat_opt.graph.arrays import Bools, Floats, GraphArrays, Ints
from remat_opt.graph.graph import Graph
from remat_opt.graph.node import Node, NodeId

__all__ = ["Bools", "Floats", "Graph", "GraphArrays", "Ints", "Node", "NodeId"]
