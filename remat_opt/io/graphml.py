"""Graphs as GraphML. networkx's reader would merge repeated ids, and invent the nodes that edges name."""

from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from remat_opt._support.reading import MAX_NESTING, require_node_count
from remat_opt.errors import GraphError
from remat_opt.io.names import Parsed, typed_ids

_CHUNK = 2**16


def parse(text: str) -> Parsed:
    if "<!ENTITY" in text:
        raise GraphError("It declares XML entities, which GraphML has no use for. Remove them.")
    require_node_count(text.count("<node "))
    keys: dict[str | None, str] = {}
    defaults: dict[str, dict[str, Any]] = {"node": {}, "graph": {}}
    nodes: list[dict[str, Any]] = []
    edges: list[tuple[str, str]] = []
    graphs: list[dict[str, Any]] = []
    directions: set[str] = set()
    for tag, element in _closed_elements(text):
        pairs = [(keys.get(x.get("key"), str(x.get("key"))), x.text) for x in element.findall("{*}data")]
        if len(values := dict(pairs)) < len(pairs):
            raise GraphError(f"The {tag} {element.get('id', '')!r} gives one attribute twice. Keep one.")
        if tag == "key":
            name = keys[element.get("id")] = element.get("attr.name") or str(element.get("id"))
            for scope in defaults if (default := element.findtext("{*}default")) else ():
                if element.get("for", "all") in (scope, "all"):
                    defaults[scope][name] = default
        elif tag == "node":
            nodes.append({**defaults["node"], **values, "id": element.get("id", "")})
        elif tag == "edge":
            edges.append((element.get("source", ""), element.get("target", "")))
            directions.add(element.get("directed", "").strip().lower())
        elif tag == "graph":
            graphs.append(defaults["graph"] | values)
        elif tag == "graphml":
            graphs = [values | graph for graph in graphs]
        # An edge's own `directed` overrides its graph's default.
        is_by_default = element.get("edgedefault") == "undirected" and "" in directions
        if tag == "hyperedge" or is_by_default or directions & {"false", "0"}:
            raise GraphError(
                "It has undirected edges. Save a directed graph, with edges from input to reader."
            )
        if tag in ("node", "edge"):
            element.clear()
    if len(graphs) != 1:
        raise GraphError(f"It holds {len(graphs)} GraphML graphs, nested ones included. Save exactly one.")
    ids = typed_ids(node["id"] for node in nodes)
    nodes = [node | {"id": ids[node["id"]]} for node in nodes]
    return nodes, [(ids.get(source, source), ids.get(target, target)) for source, target in edges], graphs[0]


def _closed_elements(text: str) -> Iterator[tuple[str, ElementTree.Element]]:
    parser: Any = ElementTree.XMLPullParser(("start", "end"))
    depth, text = 0, text.lstrip()
    try:
        for start in range(0, len(text), _CHUNK):
            parser.feed(text[start : start + _CHUNK])
            for event, element in parser.read_events():
                depth += 1 if event == "start" else -1
                if depth > MAX_NESTING:
                    raise GraphError(f"It nests over {MAX_NESTING} deep, which is the limit. Check the file.")
                if event == "end":
                    yield element.tag.rpartition("}")[2], element
        parser.close()
    except (ElementTree.ParseError, UnicodeError) as cause:
        raise GraphError(f"It is not complete XML ({cause}). Save it again.") from None
