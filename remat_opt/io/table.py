"""Graphs as a table with a row for each node, the way spreadsheets save one."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from remat_opt._support.reading import require_node_count
from remat_opt.core.graph import NodeId
from remat_opt.core.graph.node import PAGING_COSTS
from remat_opt.errors import GraphError
from remat_opt.io.names import Names, Parsed, fold, typed_ids
from remat_opt.io.numerals import decimal_mark, plain_number

_SEPARATORS = "\t;,|"
_TITLE_ROWS = 100
_REQUIRED = {"id": "id", "cost_cpu": "cost", "cost_ram": "size", "inputs": "inputs"}  # and their short names
_SIZES = ("cost_ram", "workspace")
_NUMBERS = ("cost_cpu", *_SIZES, *PAGING_COSTS)
_MOST_LINES_PER_NODE = 3


def parse(text: str, names: Names, decimal: str | None) -> Parsed:
    separator, header_line, columns = _find_header(text, names)
    require_node_count(max(text.count("\n"), text.count("\r")) // _MOST_LINES_PER_NODE)
    rows: dict[int, dict[str, Any]] = {}
    for line, cells in _rows(text, separator):
        if line > header_line and any(cells) and _columns(cells, names) != columns:
            if any(
                cell
                for cell, column in zip(cells, [*columns, *[""] * len(cells)], strict=False)
                if not column
            ):
                raise GraphError(
                    f"Line {line} has a cell under no heading. Quote a list of inputs, or add one."
                )
            rows[line] = {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
            require_node_count(len(rows))
    mark = decimal or decimal_mark((row[c] for row in rows.values() for c in _NUMBERS if c in row), separator)
    ids = typed_ids(row.get("id", "") for row in rows.values())
    edges: list[tuple[NodeId, NodeId]] = []
    for line, row in rows.items():
        try:
            if "id" not in row:
                raise GraphError("It has no id. Give it one, or remove the line.")
            if row["id"].casefold() in ("total", "totals", "grand total") and "inputs" not in row:
                raise GraphError(f"{row['id']!r} looks like a sum and not a node. Remove it, or rename it.")
            row.update({c: plain_number(row[c], mark, is_size=c in _SIZES) for c in _NUMBERS if c in row})
            row.update({c: ids.get(row[c], row[c]) for c in ("id", "produced_by") if c in row})
            edges += [(source, row["id"]) for source in _inputs(row.pop("inputs", ""), ids)]
        except GraphError as error:
            raise GraphError(f"Line {line}: {error}") from None
    return list(rows.values()), edges, {}


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as cause:
        raise GraphError(f"Line {reader.line_num} cannot be read ({cause}). Check its quotes.") from None


def _find_header(text: str, names: Names) -> tuple[str, int, list[str]]:
    nearest: set[str] = set()
    for line, content in enumerate(islice(io.StringIO(text[: 2**20], newline=""), _TITLE_ROWS), start=1):
        for separator in _SEPARATORS:
            try:
                cells = next(csv.reader([content], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:
                continue
            columns = _columns(cells, names)
            if _REQUIRED.keys() <= set(columns):
                for column in (column for column in columns if column and columns.count(column) > 1):
                    raise GraphError(f"Line {line} has two columns for {column!r}. Keep one.")
                return separator, line, columns
            nearest = max(nearest, _REQUIRED.keys() & columns, key=len)
    missing = ", ".join(short for name, short in _REQUIRED.items() if name not in nearest)
    raise GraphError(
        f"It is not JSON or GraphML, and as a table it lacks the columns: {missing}. Add them, or map your "
        "own names (attributes=, or convert --attribute)."
    )


def _columns(cells: list[str], names: Names) -> list[str]:
    short = {alias: name for name, alias in _REQUIRED.items() if name not in names.own}
    columns = [
        names.ours(cell) or short.get(fold(cell)) or ("name" if fold(cell) == "name" else cell.strip())
        for cell in cells
    ]
    # A column that the user has replaced by another is just a note.
    columns = [
        f"({cell})" if cell in names.own and not names.ours(cell) else c
        for cell, c in zip(cells, columns, strict=True)
    ]
    return columns if "id" in columns else ["id" if column == "name" else column for column in columns]


def _inputs(cell: str, ids: Mapping[str, NodeId]) -> list[NodeId]:
    """Ids apart by commas, semicolons, bars or spaces, perhaps written as a Python list."""
    parts: list[str] = []
    for part in re.split(
        "[,;|\n]", cell.removeprefix("[").removesuffix("]") if cell.startswith("[") else cell
    ):
        part = part.strip() if part.strip() in ids else part.strip(" \r'\"")
        if part in ids and len(part.split()) > 1 and all(word in ids for word in part.split()):
            raise GraphError(f"The inputs {part!r} are one id or several. Rename that node.")
        parts += [part] if part in ids else part.split()
    if cell in ids and parts != [cell] and all(part in ids for part in parts):
        raise GraphError(f"The inputs {cell!r} are one id or several. Rename that node.")
    return [ids[cell]] if cell in ids else [ids.get(part, part) for part in parts]
