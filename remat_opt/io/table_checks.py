"""Rows and cells of a table that read without an error, and yet are not what they seem."""

import math
import re
import warnings
from collections.abc import Mapping

from remat_opt.core.graph import NodeId
from remat_opt.core.graph.spelling import fold
from remat_opt.errors import GraphError
from remat_opt.io.names import Record
from remat_opt.io.unit_words import BYTES, UNIT_IN_NAME, names_a_larger_unit, without_unit

_SUMMARY = re.compile(r"(grand|sub)?(totals?|sum)|all|average|count|max|mean|median|min|overall|summary")


def refuse_summary_rows(
    rows: Mapping[int, Record], ours: Mapping[str, str], edges: list[tuple[NodeId, NodeId]]
) -> None:
    """A row with no edges is known by its name or, in any language, by holding the sums of the others."""
    connected = {node for edge in edges for node in edge}
    connected |= {row[ours["produced_by"]] for row in rows.values() if ours.get("produced_by") in row}
    totals = {
        name: sum(_number(row, ours[name]) for row in rows.values()) for name in ("cost_cpu", "cost_ram")
    }
    for line, row in rows.items():
        name = row[ours["id"]]
        if name in connected or ours.get("produced_by") in row:
            continue
        if fold(str(name)) == "fixedram":
            raise GraphError(
                f"Line {line} gives {name!r} as a node. Make it a column, which holds the total."
            )
        is_named_so = _SUMMARY.fullmatch(fold(str(name))) or "total" in str(name).casefold().split()
        holds_sums = len(rows) > 2 and all(
            total and math.isclose(2 * _number(row, ours[column]), total, rel_tol=1e-3)
            for column, total in totals.items()
        )
        if is_named_so or (holds_sums and isinstance(name, str)):
            raise GraphError(
                f"Line {line}: {name!r} looks like a sum and not a node. Remove it, or connect it."
            )


def _number(row: Record, column: str) -> float:
    try:
        return float(row.get(column, 0))
    except ValueError:  # the node will refuse it
        return 0.0


def warn_of_title(line: int, title: str, size_heading: str) -> None:
    if "fixedram" in fold(title):
        warnings.warn(
            f"Line {line} is above the header, so its fixed_ram is not read. Make it a column, or "
            "give it when reading the file (fixed_ram=, or convert --fixed-ram).",
            stacklevel=4,
        )
    elif names_a_larger_unit(title) and without_unit(size_heading, BYTES)[1] is None:
        warnings.warn(
            f"Line {line} is above the header, so its unit is not used. {UNIT_IN_NAME}", stacklevel=4
        )


def warn_of_spilled_inputs(
    rows: Mapping[int, Record],
    ours: Mapping[str, str],
    column: str,
    ids: Mapping[str, NodeId],
    are_long: bool,
) -> None:
    """A list of inputs that lacks its quotes runs on into the next `column`, and makes its row long."""
    if column == ours.get("produced_by"):
        return
    cells = {
        line: row[column]
        for line, row in rows.items()
        if column in row and row[column] != row.get(ours["id"])
    }
    spilled = [line for line, cell in cells.items() if cell in ids and ours["inputs"] in rows[line]]
    are_plain_numbers = all(isinstance(node, int) for node in ids.values()) and len(cells) > len(spilled)
    if spilled and (are_long or not (are_plain_numbers and all(cell.isdecimal() for cell in cells.values()))):
        warnings.warn(
            f"Line {spilled[0]} has the node {cells[spilled[0]]!r} under {column!r}, right after its "
            "inputs. If it is one of them, put quotes round the list.",
            stacklevel=4,
        )
