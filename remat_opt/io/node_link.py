"""Graphs as networkx node-link JSON."""

import json
import warnings
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from remat_opt._support.reading import parse_json, require_node_count
from remat_opt.core.graph import Graph, NodeId, graph, node
from remat_opt.core.graph.spelling import EXTRA_REMEDY, EXTRAS, doubts, fold, named_extras
from remat_opt.errors import GraphError
from remat_opt.io.names import Parsed, Record

FORMAT = "remat-opt-graph"
VERSION = 3
_SINCE_VERSION_3 = {"stored", "updates"}
_KEYS = {fold(key): key for key in ("format", "version", "directed", "graph", "nodes", "edges", "links")}
_ENDS = (("source", "target"), ("0", "1"))  # the second is Moccasin's spelling


def dumps(graph: Graph) -> str:
    extras = {name for node in graph.nodes for name in node.extra} | (graph.extra.keys() - {"inputs"})
    document = {
        "format": FORMAT,
        "version": VERSION,
        "directed": True,
        "multigraph": False,
        EXTRAS: sorted(map(str, extras)),  # so that they can be told from what is added by hand
        "graph": graph._attributes(),
        "nodes": [node.node_to_record(x) for x in graph.nodes],
        "edges": [{"source": source, "target": target} for source, target in graph.edges],
    }
    return json.dumps(document, default=_plain)


def parse(text: str, extras: Set[str] = frozenset()) -> tuple[Parsed, bool]:
    """Also whether it has a list of edges. A plain list of nodes is what pandas writes."""
    require_node_count(max(map(text.count, ('"cost_ram"', '"inputs"'))))  # before parsing takes its memory
    content = parse_json(text)
    document = _with_our_keys(content if isinstance(content, dict) else {"nodes": content})
    nodes, shared = document.pop("nodes", None), document.pop("graph", None) or {}
    if not isinstance(nodes, list) or not all(isinstance(node, dict) for node in nodes):
        raise GraphError(
            'Not a graph: it needs a list of "nodes", each an object. Save it as node-link JSON.'
        )
    require_node_count(len(nodes))
    if document.get("format") == FORMAT and document.get("version") not in (1, 2, 3, "1", "2", "3"):
        raise GraphError(
            f"The graph has version {document.get('version')!r}, and this release reads up to {VERSION}. "
            "Upgrade remat-opt."
        )
    if str(document.get("directed")).lower() in ("false", "0"):
        raise GraphError("The graph is undirected. Save a DiGraph, with edges from input to reader.")
    if not isinstance(shared, dict):
        raise GraphError('"graph" is not an object. Write it as {"name": ..., "fixed_ram": ...}.')
    is_as_saved = (
        document.get("format") == FORMAT and EXTRAS not in document and text == f"{json.dumps(content)}\n"
    )
    if document.get("format") == FORMAT and document["version"] not in (3, "3"):
        _keep_old_extras(nodes, document, is_as_saved)
    if is_as_saved:
        document[EXTRAS] = _extras_as_saved(nodes, shared, extras)
    listed = named_extras(document.pop(EXTRAS, None)) | named_extras(shared.get(EXTRAS))
    lists = [document.pop(key) for key in ("edges", "links") if document.get(key) is not None]
    for name, reason in doubts((), document, extras=listed | extras):
        raise GraphError(f'{name!r} is at the top level, not in "graph": {reason} {EXTRA_REMEDY}')
    if isinstance(shared.get("node_default"), dict) and "node_default" not in listed:
        defaults = shared.pop("node_default")  # networkx keeps them from GraphML
        nodes = [defaults | node for node in nodes]
    return (nodes, list(_edges(lists)), shared | {EXTRAS: listed | document.keys() & extras}), bool(lists)


def _with_our_keys(content: Record) -> Record:
    document = {_KEYS.get(fold(key), key): value for key, value in content.items()}
    if len(document) < len(content):
        raise GraphError(f"Two of its keys differ only in spelling: {list(content)}. Keep one.")
    return document


def _keep_old_extras(nodes: list[Record], document: Record, is_as_saved: bool) -> None:
    """An extra that was saved before its name had a meaning stays one, as `extra_NAME`."""
    listed = named_extras(document.get(EXTRAS))
    for name in _SINCE_VERSION_3 if is_as_saved else _SINCE_VERSION_3 & listed:
        for record in (record for record in nodes if name in record):
            record[f"extra_{name}"] = record.pop(name)
        if name in listed:
            document[EXTRAS] = listed = listed | {f"extra_{name}"}


def _extras_as_saved(nodes: list[Record], shared: Record, known: Set[str]) -> list[str]:
    """Release 0.1 wrote no list of them. In a file that is just as it wrote it, every other name is one."""
    of_nodes = [{name: x[name] for name in x.keys() - node.ATTRIBUTES} for x in nodes]
    of_graph = {name: shared[name] for name in shared.keys() - graph.ATTRIBUTES}
    for name in dict(doubts(of_nodes, of_graph, extras=known)):
        warnings.warn(f"The graph was saved with {name!r} as an extra. {EXTRA_REMEDY}", stacklevel=5)
    return [*{name for x in (*of_nodes, of_graph) for name in x}, "seconds_per_cost"]


def _edges(lists: list[Any]) -> Iterator[tuple[NodeId, NodeId]]:
    lists = list(filter(None, lists))
    if lists and (lists[0] != lists[-1] or not isinstance(lists[0], list)):
        raise GraphError('The graph\'s "edges" and "links" differ, or are no list. Give one list.')
    for edge in lists[0] if lists else ():
        ends = {fold(key): value for key, value in edge.items()} if isinstance(edge, dict) else {}
        ends = dict(zip(_ENDS[0], edge, strict=True)) if isinstance(edge, list) and len(edge) == 2 else ends
        for source, target in _ENDS:
            if source in ends and target in ends:
                yield ends[source], ends[target]
                break
        else:
            raise GraphError(f'The edge {edge!r} cannot be read. Write it as {{"source": u, "target": v}}.')


def _plain(value: object) -> object:
    """Attributes that remat_opt does not use may be of any type."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
