"""Matching the names in a file to ours, with any unit that they state."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from math import ceil
from typing import Any, NamedTuple

from remat_opt.core.graph import NodeId, graph, node
from remat_opt.core.graph.spelling import fold, nearest_name
from remat_opt.errors import GraphError, OptionError, unknown
from remat_opt.io.unit_words import BYTES, JOULES, SECONDS, VAGUE, without_unit

Record = dict[str, Any]
Parsed = tuple[list[Record], list[tuple[NodeId, NodeId]], Record]  # nodes, edges, the graph's own

SIZES = ("cost_ram", "workspace", "fixed_ram")
TIMES = ("cost_cpu", "page_in_time", "page_out_time")
_ENERGIES = ("cost_energy", "page_in_energy", "page_out_energy")
_KNOWN = (*node.ATTRIBUTES, "inputs", *graph.ATTRIBUTES)
_UNITS = ((SIZES, BYTES), (TIMES, SECONDS), (_ENERGIES, JOULES))
_REMARK = re.compile(r"[(\[][^)\]]*[)\]]\W*$")
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


class Meaning(NamedTuple):
    name: str
    unit: float | None = None  # in bytes, seconds or joules


class Names:
    """Ours in any spelling, and the user's own. `short` are further names, as a table's headings have."""

    def __init__(self, own: Mapping[str, str], short: Mapping[str, str] | None = None) -> None:
        for name in own.keys() - set(_KNOWN):
            raise OptionError(unknown("attribute", name, _KNOWN))
        self.own = dict(own)
        spellings = {**{name: name for name in _KNOWN}, **(short or {})}
        self._ours = {fold(spelling): name for spelling, name in spellings.items() if name not in own}
        self._ours |= {fold(str(theirs)): ours for ours, theirs in own.items()}
        self._meanings: dict[str, Meaning | None] = {}

    def meaning(self, name: str) -> Meaning | None:
        if name not in self._meanings:
            self._meanings[name] = self._read(name)
        return self._meanings[name]

    def _read(self, name: str) -> Meaning | None:
        whole = self._ours.get(fold(name))
        for attributes, units in _UNITS:
            rest, unit = without_unit(name, units)
            if unit and (ours := whole or self._ours.get(fold(rest))) in attributes:
                return Meaning(str(ours), unit)
        if whole in SIZES and without_unit(name, VAGUE)[1] is not None:
            raise GraphError(f"The unit of {name!r} is not clear. Write it as in (bytes), (kB) or (KiB).")
        # A remark in brackets is passed over, unless it may be a unit that matters.
        remarked = self._ours.get(fold(_REMARK.sub("", name)))
        ours = whole or (None if remarked in (*SIZES, *TIMES[1:], *_ENERGIES) else remarked)
        return Meaning(ours) if ours else None

    def standardise(self, records: list[Record], shared: Record) -> tuple[list[Record], Record]:
        """With our names, sizes in bytes, and all times in the unit of `cost_cpu`."""
        used = [
            meaning for name in {n for record in records for n in record} if (meaning := self.meaning(name))
        ]
        units = {unit for name, unit in used if name == "cost_cpu"}
        if len(units) > 1:
            raise GraphError("Its costs are in more than one unit. Use one.")
        seconds = next(iter(units), None)
        stated = {} if seconds is None else {"seconds_per_cost": seconds}
        shared = stated | self._renamed(shared, graph.ATTRIBUTES, None)
        return [self._renamed(record, _KNOWN, seconds) for record in records], shared

    def in_our_case(self, record: Record) -> Record:
        """With only the names renamed that differ from ours in letter case, spaces or hyphens."""
        plain = {name: re.sub(r"[\s-]+", "_", name.casefold()) for name in record.keys() - node.ATTRIBUTES}
        ours = {
            name: known for name, known in plain.items() if known in node.ATTRIBUTES and known not in record
        }
        return {ours.get(name, name): value for name, value in record.items()} if ours else record

    def _renamed(self, record: Record, wanted: tuple[str, ...], seconds: float | None) -> Record:
        renamed: Record = {}
        for name, value in record.items():
            ours, unit = self.meaning(name) or (None, None)
            if ours is None and name in self.own:
                continue  # the user has named another attribute for this
            is_spare = ours != name and ours in record and self.meaning(ours) == (ours, None)
            if ours not in wanted or (is_spare and nearest_name(name, wanted)):
                ours, unit = name, None  # it is reported later, as nearly one of ours
            if ours in renamed:
                raise GraphError(f"It gives {ours!r} twice, the second time as {name!r}. Keep one.")
            if unit is not None and ours in TIMES:
                if seconds is None:
                    raise GraphError(
                        f"{name!r} has a unit, and the costs have none. Give them one, as in 'cost (s)'."
                    )
                unit /= seconds
            renamed[str(ours)] = value if unit in (None, 1) else _scaled(value, unit, ours in SIZES)
        return renamed


def _scaled(value: Any, unit: Any, is_size: bool) -> Any:
    """A size is rounded up. What is no number is left for the node to refuse."""
    try:
        amount = Decimal(str(value)) * Decimal(str(unit))
        return ceil(amount) if is_size and 0 <= amount < 2**63 else float(amount)
    except (InvalidOperation, ArithmeticError):
        return value


def typed_ids(ids: Iterable[str]) -> dict[str, NodeId]:
    """A text format has no types, so ids are integers if they all read as one."""
    texts = list(ids)
    as_numbers = all(_WHOLE.fullmatch(text) for text in texts)
    return {text: int(text) if as_numbers else text for text in texts}
