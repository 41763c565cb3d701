"""Matching the names in a file to ours, with any unit that they state."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import cache
from math import ceil
from typing import Any, NamedTuple

from remat_opt.core.graph import NodeId, graph, node
from remat_opt.core.graph.spelling import EXTRA_REMEDY, EXTRAS, fold, named_extras
from remat_opt.core.graph.unit_words import BYTES, JOULES, SECONDS, UNKNOWN_SCALE, words_in
from remat_opt.errors import GraphError, OptionError, unknown

Record = dict[str, Any]
Edges = list[tuple[NodeId, NodeId]]
Parsed = tuple[list[Record], Edges, Record]  # nodes, edges, the graph's own

SIZES = ("cost_ram", "workspace", "fixed_ram")
_TIMES = ("cost_cpu", "page_in_time", "page_out_time")
_ENERGIES = ("cost_energy", "page_in_energy", "page_out_energy")
_KNOWN = (*node.ATTRIBUTES, "inputs", *graph.ATTRIBUTES)
_UNITS = dict.fromkeys(SIZES, BYTES) | dict.fromkeys(_TIMES, SECONDS) | dict.fromkeys(_ENERGIES, JOULES)
_REMARK = re.compile(r"[(\[,/]([^)\]]*)")
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


class Meaning(NamedTuple):
    name: str | None = None
    unit: float | None = None  # in bytes, seconds or joules


class Names:
    """Ours in any spelling, and the user's `own`. `short` are further names, as a table's headings have."""

    def __init__(self, own: Mapping[str, str], extras: set[str], short: Mapping[str, str]) -> None:
        for name in own.keys() - set(_KNOWN):
            raise OptionError(unknown("attribute", name, _KNOWN))
        self.own, self.extras = own, extras
        spellings = {**{name: name for name in _KNOWN}, **short}
        self._ours = {fold(spelling): name for spelling, name in spellings.items() if name not in own}
        self._ours |= {fold(str(theirs)): ours for ours, theirs in own.items()}
        self.attribute, self.meaning = cache(self._attribute), cache(self._meaning)

    def _attribute(self, name: str) -> str | None:
        """It may be followed by a remark in brackets, or by one of its units."""
        if name in self.extras or not name:
            return None
        if ours := self._ours.get(fold(name)) or self._ours.get(fold(re.split(r"[(\[]", name)[0])):
            return ours
        *words, last = words_in(name) or [""]
        ours = self._ours.get("".join(words[:-1] if words[-1:] == ["in"] else words))
        return ours if last in _UNITS.get(str(ours), ()) else None

    def _meaning(self, name: str) -> Meaning:
        ours = self.attribute(name)
        return Meaning(ours, _unit_in(name, ours) if ours in _UNITS else None)

    def standardise(self, records: list[Record], edges: Edges, shared: Record) -> Parsed:
        """With our names, sizes in bytes, and all times in the unit of `cost_cpu`."""
        kept = {
            name for name in named_extras(shared.pop(EXTRAS, None)) if self.attribute(name) not in self.own
        }
        on_nodes = {name for record in records for name in record}
        kept |= self.extras & on_nodes & shared.keys()  # it is ours in one place, and an extra in the other
        for ours in self.own.keys() - {"name", *map(self.attribute, [*on_nodes, *shared])}:
            raise GraphError(f"It has no {self.own[ours]!r} to read as {ours}. Check the name's spelling.")
        units = {self.meaning(name).unit for name in on_nodes - kept if self.attribute(name) == "cost_cpu"}
        if len(units) > 1:
            raise GraphError("Its costs are in more than one unit. Use one.")
        seconds = next(iter(units), None)
        shared = self._renamed(shared, graph.ATTRIBUTES, kept, seconds)
        if seconds and node.read_unit(shared.setdefault("seconds_per_cost", seconds)) != seconds:
            raise GraphError("Its seconds_per_cost differs from the unit in the name of its costs. Keep one.")
        shared[EXTRAS] = kept | self.extras | {f"extra_{name}" for name in self.extras}
        return [self._renamed(record, node.ATTRIBUTES, kept, seconds) for record in records], edges, shared

    def _renamed(self, record: Record, exact: tuple[str, ...], kept: set[str], seconds: Any) -> Record:
        """The file's list of extras cannot hide an `exact` name, since it serves the graph and its nodes."""
        renamed: Record = {}
        for name, value in record.items():
            is_exact = name in exact and name not in self.own
            ours, unit = Meaning(name if is_exact else None) if name in kept else self.meaning(name)
            if ours is None and name in self.own:
                continue  # the user has named another attribute for this
            ours = ours or (f"extra_{name}" if name in exact else name)
            if ours in renamed:
                raise GraphError(f"It gives {ours!r} twice, once as {name!r}. Keep one. {EXTRA_REMEDY}")
            if unit is not None and ours in _TIMES:
                if seconds is None:
                    raise GraphError(
                        f"{name!r} has a unit, and the costs have none. Give them one, as in 'cost (s)'."
                    )
                unit /= seconds
            renamed[ours] = value if unit in (None, 1) else _scaled(value, unit, ours in SIZES)
        return renamed


def _unit_in(name: str, ours: str) -> float | None:
    """Whatever stands where a unit would must be one that we know. Only a cost may be in any other."""
    text, units = unicodedata.normalize("NFKC", name), _UNITS[ours]
    words = words_in(text)
    found = {units[word] for word in words if word in units and (len(word) > 1 or word == words[-1])}
    remarks = [word for remark in _REMARK.findall(text) for word in words_in(remark) or [remark]]
    is_clear = len(found) < 2 and all(word in units or word == "in" for word in remarks)
    for word in (word for word in words if word not in units):
        is_clear &= not (UNKNOWN_SCALE.fullmatch(word) or re.search(r"..[kmg]i?b$|byte|^(\d+|[kmg]i)$", word))
    if not is_clear and (found or ours != "cost_cpu"):
        example = "(bytes), (MB) or (KiB)" if ours in SIZES else "(ms)" if ours in _TIMES else "(mJ)"
        raise GraphError(f"The unit of {name!r} is not clear. Write it as in {example}. {EXTRA_REMEDY}")
    return next(iter(found), None)


def _scaled(value: Any, unit: Any, is_size: bool) -> Any:
    """A size is rounded up. What is no number is left for the node to refuse."""
    try:
        amount = Decimal(str(value)) * Decimal(str(unit))
        return ceil(amount) if is_size and 0 <= amount < 2**63 else float(amount)
    except ArithmeticError:
        return value


def typed_ids(ids: Iterable[str]) -> dict[str, NodeId]:
    """A text format has no types, so ids are integers if they all read as one."""
    texts = list(ids)
    as_numbers = all(_WHOLE.fullmatch(text) for text in texts)
    return {text: int(text) if as_numbers else text for text in texts}
