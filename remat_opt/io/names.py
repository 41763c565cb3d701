"""Matching the names in a file to node attributes."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from remat_opt.core.graph import NodeId
from remat_opt.core.graph.node import ATTRIBUTES
from remat_opt.errors import GraphError, OptionError, unknown

Parsed = tuple[
    list[dict[str, Any]], list[tuple[NodeId, NodeId]], dict[str, Any]
]  # nodes, edges, the graph's own

_KNOWN = (*ATTRIBUTES, "inputs")
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Without regard to letter case, spaces, hyphens or a note that it is in bytes."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"[(\[](b|bytes)[)\]]", "", name.casefold()).strip())


class Names:
    """Ours in any letter case, and the user's own."""

    def __init__(self, own: Mapping[str, str]) -> None:
        for name in own.keys() - set(_KNOWN):
            raise OptionError(unknown("attribute", name, _KNOWN))
        self.own = dict(own)
        self._ours = {name: name for name in _KNOWN if name not in own}
        self._ours |= {fold(str(theirs)): ours for ours, theirs in own.items()}

    def ours(self, name: str) -> str | None:
        return self._ours.get(fold(name))

    def standardise(self, record: Mapping[str, Any]) -> dict[str, Any]:
        renamed: dict[str, Any] = {}
        for name, value in record.items():
            ours = self.ours(name)
            if ours is None and name in self.own:
                continue  # the user has named another attribute for this
            if (ours or name) in renamed:
                raise GraphError(f"A node gives {ours!r} twice, the second time as {name!r}. Keep one.")
            renamed[name if ours in (None, "inputs") else str(ours)] = value
        return renamed


def typed_ids(ids: Iterable[str]) -> dict[str, NodeId]:
    """A text format has no types, so ids are integers if they all read as one."""
    texts = list(ids)
    as_numbers = all(_WHOLE.fullmatch(text) for text in texts)
    return {text: int(text) if as_numbers else text for text in texts}
