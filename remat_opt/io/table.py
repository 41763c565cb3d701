"""Graphs as a table with a row for each node, the way spreadsheets and pandas save one."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from remat_opt._support.reading import MAX_FILE_BYTES, require_node_count
from remat_opt.core.graph import NodeId
from remat_opt.core.graph.node import FLAGS, PAGING_COSTS
from remat_opt.errors import GraphError
from remat_opt.io.inputs import MISSING, as_id, parse_inputs
from remat_opt.io.names import SIZES, Names, Parsed, Record, typed_ids
from remat_opt.io.numerals import decimal_mark, plain_number
from remat_opt.io.table_checks import refuse_summary_rows, warn_of_spilled_inputs, warn_of_title

SHORT_NAMES = {"cost": "cost_cpu", "size": "cost_ram"}
_SEPARATORS = "\t;,|"
_TITLE_ROWS = 100
_REQUIRED = {"id": "id", "cost_cpu": "cost", "cost_ram": "size", "inputs": "inputs"}  # as messages call them
_NUMBERS = ("cost_cpu", "seconds_per_cost", *SIZES, *PAGING_COSTS)
_MOST_LINES_PER_NODE = 3


class _Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]
    columns: list[str]  # what the rows call each; empty for one with no heading
    ours: dict[str, str]  # the column that holds each of our attributes


def parse(text: str, names: Names, decimal: str | None) -> Parsed:
    """The nodes keep the file's own headings, but for their ids."""
    header = _find_header(text, names)
    require_node_count(max(text.count("\n"), text.count("\r")) // _MOST_LINES_PER_NODE)
    (rows, lengths), ours = _read_rows(text, header), header.ours
    numbers = {ours[name]: name in SIZES for name in _NUMBERS if name in ours}
    mark = decimal or decimal_mark(
        (row[c] for row in rows.values() for c in numbers if c in row), header.separator
    )
    _undo_floats(rows, [ours[name] for name in ("id", "inputs", "produced_by", *FLAGS) if name in ours], mark)
    ids = typed_ids(row.get(ours["id"], "") for row in rows.values())
    after_inputs = "".join(header.columns[header.columns.index(ours["inputs"]) + 1 :][:1])
    if len(set(lengths.values())) > 1:  # rows that leave out their last cells can hide one too many
        shortest = min(lengths.values())
        warn_of_spilled_inputs(
            {x: rows[x] for x in rows if lengths[x] > shortest}, ours, after_inputs, ids, True
        )
    if (
        after_inputs not in (*numbers, ours["id"], ours.get("produced_by"))
        and len(set(lengths.values())) == 1
    ):
        warn_of_spilled_inputs(rows, ours, after_inputs, ids, False)
    edges: list[tuple[NodeId, NodeId]] = []
    for line, row in rows.items():
        try:
            if ours["id"] not in row:
                raise GraphError("It has no id. Give it one, or remove the line.")
            row.update({c: plain_number(row[c], mark, is_size=numbers[c]) for c in numbers if c in row})
            row.update({c: as_id(row[c], ids) for c in (ours["id"], ours.get("produced_by", "")) if c in row})
            edges += [(source, row[ours["id"]]) for source in parse_inputs(row.pop(ours["inputs"], ""), ids)]
        except GraphError as error:
            raise GraphError(f"Line {line}: {error}") from None
    refuse_summary_rows(rows, ours, edges)
    return list(rows.values()), edges, {}


def _read_rows(text: str, header: _Header) -> tuple[dict[int, Record], dict[int, int]]:
    """By line: the row without its empty cells, and how many cells it had."""
    rows: dict[int, Record] = {}
    lengths, width = dict[int, int](), len(header.columns)
    may_be_missing = set(header.ours.values()) - {
        header.ours[n] for n in ("id", "inputs", "name") if n in header.ours
    }
    for line, cells in _lines(text, header.separator):
        if line < header.line:
            warn_of_title(line, " ".join(cells), header.ours["cost_ram"])
        if line <= header.line or not any(cells) or cells == header.cells:
            continue
        # The first column of a table from pandas is its index, and has no heading.
        if any(
            cell and not column for cell, column in zip(cells[1:], header.columns[1:], strict=False)
        ) or any(cells[width:]):
            raise GraphError(f"Line {line} has a cell under no heading. Quote a list of inputs, or add one.")
        lengths[line] = len(cells)
        rows[line] = {
            column: cell
            for column, cell in zip(header.columns, cells, strict=False)
            if column and cell and not (cell in MISSING and column in may_be_missing)
        }
        require_node_count(len(rows))
    longer = [line for line, length in lengths.items() if length > width]
    if longer and width in lengths.values() and header.columns[-1] != header.ours["inputs"]:
        raise GraphError(f"Line {longer[0]} has more cells than the others. Quote its list of inputs.")
    return rows, lengths


def _undo_floats(rows: dict[int, Record], columns: list[str], mark: str | None) -> None:
    """A column of whole numbers that pandas has written as floats."""
    whole = re.compile(rf"-?\d+{re.escape(mark or '.')}0")
    for column in columns:
        filled = [row for row in rows.values() if row.get(column, "nan") not in MISSING]
        if all(whole.fullmatch(row[column]) for row in filled):
            for row in filled:
                row[column] = row[column][:-2]


def _lines(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as cause:
        raise GraphError(f"Line {reader.line_num} cannot be read ({cause}). Check its quotes.") from None
    finally:
        csv.field_size_limit(limit)


def _find_header(text: str, names: Names) -> _Header:
    nearest: set[str] = set()
    for line, content in enumerate(islice(io.StringIO(text[: 2**20], newline=""), _TITLE_ROWS), start=1):
        for separator in _SEPARATORS:
            try:
                cells = [
                    cell.strip()
                    for cell in next(csv.reader([content], delimiter=separator, skipinitialspace=True), [])
                ]
            except csv.Error:
                continue
            columns, ours = _columns(cells, names)
            if _REQUIRED.keys() <= ours.keys():
                for column in (column for column in columns if column and columns.count(column) > 1):
                    raise GraphError(f"Line {line} has two columns for {column!r}. Keep one.")
                return _Header(separator, line, cells, columns, ours)
            nearest = max(nearest, _REQUIRED.keys() & ours.keys(), key=len)
    missing = ", ".join(short for name, short in _REQUIRED.items() if name not in nearest)
    raise GraphError(
        f"It is not JSON or GraphML, and as a table it lacks the columns: {missing}. Add them, or map your "
        "own names (attributes=, or convert --attribute)."
    )


def _columns(cells: list[str], names: Names) -> tuple[list[str], dict[str, str]]:
    """With no column of ids, the names serve, or else a first column with no heading."""
    columns, ours = list(cells), dict[str, str]()
    for cell in cells:
        if (meaning := names.meaning(cell)) is not None and (
            meaning.name not in ours or cell == meaning.name
        ):
            ours[meaning.name] = cell
    if "id" not in ours and "id" not in names.own and ("name" in ours or cells[:1] == [""]):
        columns[cells.index(ours.pop("name", ""))] = ours["id"] = "id"
    return columns, ours
