"""Graphs as a table with a row for each node, the way spreadsheets and pandas save one."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from remat_opt._support import reading
from remat_opt.core.graph.node import FLAGS, LINKS, PAGING_COSTS
from remat_opt.core.graph.spelling import EXTRA_REMEDY, fold
from remat_opt.core.graph.unit_words import UNKNOWN_SCALE, unused_unit, words_in
from remat_opt.errors import GraphError
from remat_opt.io.inputs import MISSING
from remat_opt.io.names import SIZES, Names, Record, typed_ids
from remat_opt.io.numerals import decimal_mark, plain_number

SHORT_NAMES = {"cost": "cost_cpu", "size": "cost_ram"}
_SEPARATORS = "\t;,|"
_TITLE_ROWS = 100
_REQUIRED = {"id": "id", "cost_cpu": "cost", "cost_ram": "size", "inputs": "inputs"}  # as messages call them
_NUMBERS = ("cost_cpu", "seconds_per_cost", *SIZES, *PAGING_COSTS)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # StringIO would copy the text at four times its size


class _Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]
    columns: list[str]  # what the rows call each; empty for one with no heading
    ours: dict[str, str]  # the column that holds each of our attributes


def parse(text: str, names: Names, decimal: str | None, given: Mapping[str, Any]) -> list[Record]:
    """The nodes keep the file's own headings, but for their ids."""
    header = _find_header(text, names)
    if text.count("\n") + text.count("\r") > reading.MAX_NODES:  # count them before keeping any
        reading.require_node_count(sum(1 for _ in islice(_rows(text, header), reading.MAX_NODES + 1)))
    for line, cells in _lines(text, header.separator):
        if line >= header.line:
            break
        _require_mere_title(line, cells, header, names, given)
    cells_by_line, ours = dict(_rows(text, header)), header.ours
    rows = {line: _record(line, cells, header) for line, cells in cells_by_line.items()}
    numbers = {ours[name]: name in SIZES for name in _NUMBERS if name in ours}
    mark = decimal or decimal_mark(
        (row[c] for row in rows.values() for c in numbers if c in row), header.separator
    )
    for name in ours.keys() & {"id", *LINKS, *FLAGS}:
        _undo_floats(rows, ours[name], mark)
    ids = typed_ids(row[ours["id"]] for row in rows.values())
    inputs = {row.get(ours["inputs"], "") for row in rows.values()}
    # "1,0" is also two ids. Only pandas, known by its index, writes the node 0 as "0,0".
    is_pandas = header.cells[0] == "" and "0,0" in inputs
    if _undo_floats(rows, ours["inputs"], mark) and "0" in ids and "," in "".join(inputs) and not is_pandas:
        raise GraphError("Inputs such as '1,0' are one id or two. Put a space between ids, and no decimals.")
    _require_whole_inputs(rows, {x: len(cells) for x, cells in cells_by_line.items()}, header, names, ids)
    for line, row in rows.items():
        try:
            row.update({c: plain_number(row[c], mark, is_size=numbers[c]) for c in numbers if c in row})
        except GraphError as error:
            raise GraphError(f"Line {line}: {error}") from None
        row[ours["id"]] = ids[row[ours["id"]]]
    mapped = dict.fromkeys(ours[name] for name in names.own.keys() & ours.keys() - {"name"})  # even if empty
    return [mapped | row for row in rows.values()]


def _record(line: int, cells: list[str], header: _Header) -> Record:
    # The first column of a table from pandas is its index, and has no heading.
    if any(cell for x, cell in enumerate(cells) if x and not "".join(header.columns[x : x + 1])):
        raise GraphError(f"Line {line} has a cell under no heading. Quote a list of inputs, or add one.")
    row = {column: cell for column, cell in zip(header.columns, cells, strict=False) if column and cell}
    for name, column in header.ours.items():
        if row.get(column) in MISSING and name not in ("id", "inputs", "name"):
            del row[column]
    if header.ours["id"] not in row:
        raise GraphError(f"Line {line} has no id. Give it one, or remove it; units go in the headings.")
    return row


def _require_mere_title(
    line: int, cells: list[str], header: _Header, names: Names, given: Mapping[str, Any]
) -> None:
    title = " ".join(cells).strip()
    size, cost = (names.meaning(header.ours[name]).unit for name in ("cost_ram", "cost_cpu"))
    words = words_in(title)
    if sum(bool(re.fullmatch(r"[\d.,]+", cell)) for cell in cells) > 1:
        remedy = "Move it below the header if it is a node, or else remove it"
    elif any(fold(name) in fold(title) for name in {"fixed_ram", "seconds_per_cost"} - given.keys()):
        remedy = "Make it a column, or give it when reading the file (fixed_ram=, seconds_per_cost=)"
    elif unused_unit(words, cost or given.get("seconds_per_cost"), size) or any(
        len(word) > 1 and not word.isdecimal() and UNKNOWN_SCALE.fullmatch(word) for word in words
    ):
        remedy = "Remove it, and state a unit in the heading, as in 'size (MB)' or 'cost (ms)'"
    else:
        return
    raise GraphError(f"Line {line}, {title!r:.60}, is above the header, so it would not be read. {remedy}.")


def _require_whole_inputs(
    rows: dict[int, Record], lengths: dict[int, int], header: _Header, names: Names, ids: Mapping[str, Any]
) -> None:
    """A list of inputs that lacks its quotes runs on into the next column."""
    own, inputs, shortest = header.ours["id"], header.ours["inputs"], min(lengths.values(), default=0)
    for column in header.columns[header.columns.index(inputs) + 1 :][:1]:
        cells = {x: row[column] for x, row in rows.items() if row.get(column, row[own]) != row[own]}
        named = {x for x, cell in cells.items() if cell in ids and inputs in rows[x]}
        # In a column of whole numbers, some are ids by chance.
        by_chance = len(cells) > len(named) and all(map(str.isdecimal, cells.values()))
        may_name = by_chance or names.attribute(column)
        for line, length in lengths.items():
            is_spilled = line in named and column not in names.extras and (length > shortest or not may_name)
            if is_spilled or length > max(shortest, len(header.columns)):
                raise GraphError(
                    f"Line {line}: its inputs seem to run on into {column!r}. Quote the list, or "
                    f"give every row a cell for each column. {EXTRA_REMEDY}"
                )


def _undo_floats(rows: dict[int, Record], column: str, mark: str | None) -> bool:
    """pandas writes a column of whole numbers with gaps as floats. Returns whether this was one."""
    whole = re.compile(rf"-?\d+[{mark or '.,'}]0")
    filled = [row for row in rows.values() if row.get(column, "nan") not in MISSING]
    if not all(whole.fullmatch(row[column]) for row in filled):
        return False
    for row in filled:
        row[column] = row[column][:-2]
    return bool(filled)


def _rows(text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    for line, cells in _lines(text, header.separator):
        if line > header.line and any(cells) and cells != header.cells:
            yield line, cells


def _lines(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    lines = map(re.Match.group, _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    limit = csv.field_size_limit(reading.MAX_FILE_BYTES)
    try:
        for cells in reader:
            yield reader.line_num, list(map(str.strip, cells))
    except csv.Error as cause:
        raise GraphError(f"Line {reader.line_num} cannot be read ({cause}). Check its quotes.") from None
    finally:
        csv.field_size_limit(limit)


def _find_header(text: str, names: Names) -> _Header:
    nearest: set[str] = set()
    for line, content in enumerate(islice(_LINE.finditer(text, 0, 2**16), _TITLE_ROWS), start=1):
        for separator in _SEPARATORS:
            reader = csv.reader([content[0]], delimiter=separator, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader)]
            columns, ours = list(cells), {x: cell for cell in reversed(cells) if (x := names.attribute(cell))}
            # With no column of ids, the names serve, or else a first column with no heading.
            if "id" not in {*ours, *names.own} and ("name" in ours or cells[:1] == [""]):
                columns[cells.index(ours.pop("name", ""))] = ours["id"] = "id"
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
