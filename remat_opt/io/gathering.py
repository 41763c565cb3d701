"""What a file says on its nodes about the whole graph: edges, fixed RAM, the unit and the order."""

import math
import re
from typing import Any

from remat_opt.core.graph import NodeId
from remat_opt.core.graph.node import LINKS, read_bytes, read_cost, read_id, read_unit
from remat_opt.core.graph.spelling import EXTRA_REMEDY, EXTRAS, fold
from remat_opt.errors import GraphError
from remat_opt.io.inputs import as_id, parse_inputs
from remat_opt.io.names import Edges, Parsed, Record

_SUMMARY = re.compile(r"(grand|sub)?(totals?|sum)|all|average|count|max|mean|median|min|overall|summary")


def gathered(records: list[Record], edges: Edges, shared: Record) -> Parsed:
    def take(name: str) -> dict[NodeId, Any]:
        holders = [] if name in shared[EXTRAS] else [record for record in records if name in record]
        return {_id_of(x): value for x in holders if (value := x.pop(name)) is not None}

    shared = {name: value for name, value in shared.items() if value is not None}
    nodes = dict.fromkeys(map(_id_of, records))
    # In text, "1" is the node "1" if there is one, and otherwise the node 1.
    ids: dict[str, NodeId] = {str(node): node for node in sorted(nodes, key=lambda x: isinstance(x, str))}
    for name, read in (("fixed_ram", lambda x: read_bytes("fixed_ram", x)), ("seconds_per_cost", read_unit)):
        if given := take(name):
            values: set[Any] = {read(x) for x in [*given.values(), shared.get(name)] if x is not None}
            first, *others = sorted(values)
            if others or 1 < len(given) < len(nodes):
                fault = f"as both {first} and {others[-1]}" if others else "on only some nodes"
                raise GraphError(f"It gives {name} {fault}. Give the graph's total, once or on every node.")
            shared[name] = first
    if isinstance(shared.get("order"), str):
        shared["order"] = parse_inputs(shared["order"], ids)
    try:
        if "order" not in shared and (places := take("order")):
            shared["order"] = sorted(places, key=lambda node: read_cost("order", places[node]))
        for node, inputs in take("inputs").items():
            listed = parse_inputs(inputs, ids) if isinstance(inputs, str) else inputs
            for source in map(read_id, listed if isinstance(listed, list) else [listed]):
                if str(source) not in ids:
                    raise GraphError(f"Node {node!r} has the input {source!r}, which is not a node. Add it.")
                edges.append((source if source in nodes else ids[str(source)], node))
    except GraphError as error:
        raise GraphError(f"In a node's 'inputs' or 'order': {error} {EXTRA_REMEDY}") from None
    for record in records:
        for name in (name for name in LINKS if isinstance(record.get(name), str)):
            record[name] = as_id(record[name], ids)
    return records, edges, shared


def refuse_summary_rows(rows: list[Record], edges: Edges) -> None:
    """A row with no edges is known by its name or, in any language, by holding the sums of the others."""
    connected = {node for edge in edges for node in edge} | {
        str(row.get(x, "")) for row in rows for x in LINKS
    }
    totals = {name: sum(_number(row.get(name)) for row in rows) for name in ("cost_cpu", "cost_ram")}
    for row in rows:
        name = _id_of(row)
        if not isinstance(name, str) or name in connected or any(row.get(x) is not None for x in LINKS):
            continue
        if fold(name).startswith("fixedram"):
            raise GraphError(f"It gives {name!r} as a node. Make it a column, which holds the total.")
        holds_sums = len(rows) > 2 and all(
            total and math.isclose(2 * _number(row.get(column)), total, rel_tol=1e-3)
            for column, total in totals.items()
        )
        if holds_sums or _SUMMARY.fullmatch(fold(name)) or "total" in name.casefold().split():
            raise GraphError(f"The row {name!r} looks like a sum and not a node. Remove it, or connect it.")


def _id_of(record: Record) -> NodeId:
    if record.get("id") is None and record.get("name") is None:
        raise GraphError(f"A node has neither 'id' nor 'name', only {list(record)}. Give it an id.")
    return read_id(record["name"] if record.get("id") is None else record["id"])


def _number(value: Any) -> float:
    try:
        return read_cost("", value)
    except GraphError:  # the node will refuse it
        return 0.0
