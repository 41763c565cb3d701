"""What a file says on its nodes about the whole graph: edges, fixed RAM, the unit and the order."""

import warnings
from typing import Any

from remat_opt.core.graph import NodeId
from remat_opt.core.graph.node import read_bytes, read_cost, read_id, read_unit
from remat_opt.errors import GraphError
from remat_opt.io.inputs import parse_inputs
from remat_opt.io.names import Parsed, Record
from remat_opt.io.unit_words import UNIT_IN_NAME, names_a_larger_unit


def gathered(records: list[Record], edges: list[tuple[NodeId, NodeId]], shared: Record) -> Parsed:
    shared = {name: value for name, value in shared.items() if value is not None}
    for name, read in (("fixed_ram", lambda x: read_bytes("fixed_ram", x)), ("seconds_per_cost", read_unit)):
        if given := _taken(records, name):
            values = {read(value) for value in [*given.values(), *([shared[name]] if name in shared else [])]}
            if len(values) > 1:
                raise GraphError(
                    f"It gives {name} as both {min(values)} and {max(values)}. Give the graph's total, "  # type: ignore[type-var]
                    "once or the same on every node."
                )
            if 1 < len(given) < len(records):
                raise GraphError(
                    f"Some of its nodes give {name}. Give the graph's total, once or on every node."
                )
            shared[name] = values.pop()
    if "order" not in shared and (ranks := _ranks(records)):
        shared["order"] = [_id_of(records[position]) for position in sorted(ranks, key=ranks.__getitem__)]
    edges = [*edges, *_edges_from_inputs(records, edges)]
    if len(records) > 2 and not edges:
        warnings.warn(
            "The graph has no edges, so no tensor is ever kept. List them, or give each node its 'inputs'.",
            stacklevel=3,
        )
    return records, edges, shared


def warn_of_stray_unit(records: list[Record], shared: Record) -> None:
    """Such as a column `unit` that holds MB."""
    for record in (shared, *records[:1], *records[-1:]):
        for name, value in record.items():
            if "unit" in name.casefold() and names_a_larger_unit(str(value)):
                warnings.warn(
                    f"The attribute {name!r} holds {value!r:.50}, which is not used. {UNIT_IN_NAME}",
                    stacklevel=3,
                )
                return


def _taken(records: list[Record], name: str) -> dict[int, Any]:
    return {
        position: value
        for position, record in enumerate(records)
        if (value := record.pop(name, None)) is not None
    }


def _id_of(record: Record) -> NodeId:
    return read_id(record.get("name") if record.get("id") is None else record["id"])


def _ranks(records: list[Record]) -> dict[int, float]:
    """By position, if every node has a number for its place. Any other `order` is reported as unused."""
    try:
        ranks = {position: read_cost("order", record["order"]) for position, record in enumerate(records)}
    except (KeyError, GraphError):
        return {}
    _taken(records, "order")
    return ranks


def _edges_from_inputs(
    records: list[Record], edges: list[tuple[NodeId, NodeId]]
) -> list[tuple[NodeId, NodeId]]:
    """Beside a list of edges, `inputs` may be something else, such as shapes."""
    if not any(record.get("inputs") is not None for record in records):
        return []
    ids, found = {str(node): node for node in map(_id_of, records)}, []
    try:
        for record in records:
            inputs = record.get("inputs")
            listed = (
                parse_inputs(inputs, ids) if isinstance(inputs, str) else [] if inputs is None else inputs
            )
            for source in listed if isinstance(listed, list) else [listed]:
                if (key := str(read_id(source))) not in ids:
                    raise GraphError(
                        f"Node {_id_of(record)!r} has the input {source!r}, which is not a node. Add it."
                    )
                found.append((ids[key], _id_of(record)))
    except GraphError:
        if edges:
            return []
        raise
    _taken(records, "inputs")
    if edges and (unlisted := set(found) - {(read_id(u), read_id(v)) for u, v in edges}):
        example = " -> ".join(map(repr, min(unlisted, key=str)))
        warnings.warn(f"The nodes' inputs add edges that its list lacks, such as {example}.", stacklevel=4)
    return found
