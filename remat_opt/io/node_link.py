"""Graphs as networkx node-link JSON."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from remat_opt._support.reading import parse_json, require_node_count
from remat_opt.core.graph import Graph, NodeId
from remat_opt.core.graph.graph import ATTRIBUTES
from remat_opt.core.graph.node import node_to_record
from remat_opt.core.graph.spelling import fold, names_in, warn_of_near_names
from remat_opt.errors import GraphError
from remat_opt.io.names import Parsed

FORMAT = "remat-opt-graph"
VERSION = 2  # only a graph whose costs are in a stated unit other than seconds needs more than 1
_ENDS = (("source", "target"), ("0", "1"))  # the second is Moccasin's spelling


def dumps(graph: Graph) -> str:
    document = {
        "format": FORMAT,
        "version": 1 if graph.seconds_per_cost in (None, 1) else 2,
        "directed": True,
        "multigraph": False,
        "graph": graph._attributes(),
        "nodes": [node_to_record(node) for node in graph.nodes],
        "edges": [{"source": source, "target": target} for source, target in graph.edges],
    }
    return json.dumps(document, default=_plain)


def parse(text: str) -> tuple[Parsed, bool]:
    """Also whether remat_opt wrote it. A plain list of nodes is what pandas writes."""
    require_node_count(text.count('"cost_ram"'))  # before the time and memory that parsing takes
    document = parse_json(text)
    document = {"nodes": document} if isinstance(document, list) else document
    nodes = document.get("nodes") if isinstance(document, dict) else None
    if not isinstance(nodes, list) or not all(isinstance(node, dict) for node in nodes):
        raise GraphError(
            'Not a graph: it needs a list of "nodes", each an object. Save it as node-link JSON.'
        )
    if document.get("format") == FORMAT and document.get("version") not in (1, 2, "1", "2"):
        raise GraphError(
            f"The graph has version {document.get('version')!r}, and this release reads up to {VERSION}. "
            "Upgrade remat-opt."
        )
    if document.get("directed") is False:
        raise GraphError("The graph is undirected. Save a DiGraph, with edges from input to reader.")
    attributes = document.get("graph") or {}
    if not isinstance(attributes, dict):
        raise GraphError('"graph" is not an object. Write it as {"name": ..., "fixed_ram": ...}.')
    require_node_count(len(nodes))
    is_our_own = document.get("format") == FORMAT
    others = {key: document[key] for key in document.keys() - {"graph", "nodes", "edges", "links"}}
    for name in names_in(others):
        if fold(name).startswith("fixedram") or (name in others and fold(name) in map(fold, ATTRIBUTES[1:])):
            raise GraphError(f'"{name}" is at the top level, or in an object there. Move it into "graph".')
    warn_of_near_names(names_in(others), ATTRIBUTES[1:], "file's")
    if not is_our_own and isinstance(attributes.get("node_default"), dict):  # networkx's, from GraphML
        defaults = attributes.pop("node_default")
        nodes = [defaults | node for node in nodes]
    has_inputs = any(fold(name) == "inputs" for node in nodes[:2] + nodes[-1:] for name in node)
    edges = [] if has_inputs and not document.keys() & {"edges", "links"} else list(_edges(document))
    return (nodes, edges, attributes), is_our_own


def _edges(document: dict[str, Any]) -> Iterator[tuple[NodeId, NodeId]]:
    lists = [document[key] for key in ("edges", "links") if isinstance(document.get(key), list)]
    if not lists:
        raise GraphError('The graph has no list of "edges" or "links". Add one, empty if there are no edges.')
    if all(lists) and lists[0] != lists[-1]:
        raise GraphError('The graph has both "edges" and "links", and they differ. Keep one.')
    for edge in lists[0] or lists[-1]:
        edge = dict(zip(_ENDS[0], edge, strict=True)) if isinstance(edge, list) and len(edge) == 2 else edge
        for source, target in _ENDS:
            if isinstance(edge, dict) and source in edge and target in edge:
                yield edge[source], edge[target]
                break
        else:
            raise GraphError(f'The edge {edge!r} cannot be read. Write it as {{"source": u, "target": v}}.')


def _plain(value: object) -> object:
    """Attributes that remat_opt does not use may be of any type."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
