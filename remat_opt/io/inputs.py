"""A list of inputs that is written as text."""

import re
from collections.abc import Mapping

from remat_opt.core.graph import NodeId
from remat_opt.errors import GraphError

MISSING = frozenset({"nan", "NaN", "None", "<NA>", "NA", "N/A", "null", "NULL"})  # as tools write it
_COLLECTION = re.compile(r"(?:array|set|frozenset|list|tuple)?[(\[{](.*)[)\]}]", re.DOTALL)
_SCALAR_TYPE = re.compile(r"\bnp\.\w+\(")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;()\[\]{}'"]+)""")
_FLOAT = re.compile(r"(-?\d+)\.00?")


def as_id(text: str, ids: Mapping[str, NodeId]) -> NodeId:
    """pandas writes a column of whole numbers with gaps as floats."""
    whole = _FLOAT.fullmatch(text) if text not in ids else None
    return ids.get(whole[1] if whole else text, text)


def parse_inputs(cell: str, ids: Mapping[str, NodeId]) -> list[NodeId]:
    """Ids apart by commas, semicolons, bars or spaces, or as Python prints a list, tuple, set or array."""
    if cell in MISSING and cell not in ids:
        return []
    collection = _COLLECTION.fullmatch(cell)
    inside = _SCALAR_TYPE.sub("(", collection[1]) if collection else cell
    if collection and (inside != collection[1] or re.match(r"""[\s(\[{]*['"]""", inside)):
        parts = ["".join(groups) for groups in _ITEM.findall(inside)]
    else:
        parts = [word for part in re.split("[,;|\n]", inside) for word in _words(part, ids)]
    if cell in ids and parts != [cell] and all(part in ids for part in parts):
        raise GraphError(f"The inputs {cell!r} are one id or several. Rename that node.")
    return [ids[cell]] if cell in ids else [as_id(part, ids) for part in parts]


def _words(part: str, ids: Mapping[str, NodeId]) -> list[str]:
    part = part.strip() if part.strip() in ids else part.strip(" \r'\"")
    if part in ids and len(part.split()) > 1 and all(word in ids for word in part.split()):
        raise GraphError(f"The inputs {part!r} are one id or several. Rename that node.")
    return [part] if part in ids else part.split()
