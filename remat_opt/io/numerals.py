"""Numbers as spreadsheets write them."""

import re
from collections.abc import Iterable

from remat_opt.errors import GraphError

_SPACES = "[ \u00a0\u202f\u2009'\u2019]"
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,024 is a thousand and more, or one and a bit


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The mark that the table's unambiguous numbers use, if any shows it."""
    shown: dict[str, str] = {}
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and not _EITHER.fullmatch(cell) and re.fullmatch(rf"(\d|[.,eE+-]|{_SPACES})+", cell):
            groups_only = len(marks) > 1 and len(set(marks)) == 1
            shown.setdefault(_other(marks[-1]) if groups_only else marks[-1], cell)
    if len(shown) > 1:
        raise GraphError(f"Its numbers mix decimal marks, as in {shown['.']!r} and {shown[',']!r}. Use one.")
    return next(iter(shown), "." if separator == "," else None)


def plain_number(cell: str, mark: str | None, *, is_size: bool) -> str:
    """With a decimal point and no grouping. What is no number at all is left for the node to refuse."""
    if mark is None and _EITHER.fullmatch(cell):
        raise GraphError(f"{cell!r} reads two ways. Give the decimal mark (decimal=, or convert --decimal).")
    if is_size and re.fullmatch(r"[\d.,]+E\+\d+", cell):
        raise GraphError(
            f"The size {cell!r} looks rounded by a spreadsheet. Format the column as whole numbers."
        )
    mark = mark or "."
    grouping = f"(?:{re.escape(_other(mark))}|{_SPACES})"
    if re.fullmatch(rf"[1-9]\d{{0,2}}({grouping}\d{{3}})+({re.escape(mark)}\d*)?", cell):
        cell = re.sub(grouping, "", cell)
    if _other(mark) in cell:
        raise GraphError(f"{cell!r} is no number with {mark!r} as the decimal mark. Correct it.")
    return cell.replace(mark, ".")


def _other(mark: str) -> str:
    return "," if mark == "." else "."
