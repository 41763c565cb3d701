"""One node of a graph, and how its attributes are read and checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from remat_opt.errors import GraphError

NodeId = int | str

MAX_BYTES = 2**58  # leaves room to add and offset sizes in 64 bits
MAX_COST = 1e100
PAGING_COSTS = ("cost_energy", "page_in_energy", "page_out_energy", "page_in_time", "page_out_time")
FLAGS = ("backward", "output", "recomputable", "stored")
LINKS = ("produced_by", "updates")  # the attributes that hold the id of another node
_OTHER_SPELLINGS = {"cost_cpu": "duration", "cost_ram": "out_cost"}  # Moccasin's
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Node:
    """An operation with its first result or, with `produced_by`, a further result of one.

    A `stored` node is a tensor alone, such as a weight: no operation makes it, and its home is the storage.
    A result that `updates` such a tensor, or a later version of one, is written over it in place.
    """

    id: NodeId
    cost_cpu: float
    cost_ram: int
    workspace: int = field(default=0, kw_only=True)
    backward: bool = field(default=False, kw_only=True)
    output: bool = field(default=False, kw_only=True)
    recomputable: bool = field(default=True, kw_only=True)
    produced_by: NodeId | None = field(default=None, kw_only=True)
    stored: bool = field(default=False, kw_only=True)
    updates: NodeId | None = field(default=None, kw_only=True)
    cost_energy: float | None = field(default=None, kw_only=True)
    page_in_energy: float | None = field(default=None, kw_only=True)
    page_out_energy: float | None = field(default=None, kw_only=True)
    page_in_time: float | None = field(default=None, kw_only=True)
    page_out_time: float | None = field(default=None, kw_only=True)
    extra: Mapping[str, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        values = vars(self)
        values["id"] = read_id(self.id)
        try:
            values["cost_cpu"] = read_cost("cost_cpu", self.cost_cpu)
            values["cost_ram"] = read_bytes("cost_ram", self.cost_ram)
            values["workspace"] = read_bytes("workspace", self.workspace)
            for name in FLAGS:
                values[name] = _read_flag(name, values[name])
            for name in PAGING_COSTS:
                if values[name] is not None:
                    values[name] = read_cost(name, values[name])
            if self.produced_by is not None:
                values["produced_by"] = read_id(self.produced_by)
                if self.cost_cpu or self.workspace or self.cost_energy:
                    raise GraphError(f"a further result has no cost. Move it to {self.produced_by!r}.")
            if self.updates is not None:
                values["updates"] = read_id(self.updates)
            if self.stored or self.updates is not None:
                self._check_stored()
        except GraphError as error:
            raise GraphError(f"Node {self.id!r}: {error}") from None

    def _check_stored(self) -> None:
        if self.output:
            raise GraphError(
                "a stored tensor ends where it began, so it is no output. To hold it in RAM, use Keep."
            )
        if self.stored and (self.cost_cpu or self.workspace or self.cost_energy):
            raise GraphError("no operation makes a stored tensor, so it has no cost or workspace. Give it 0.")
        if self.stored and (self.produced_by is not None or self.updates is not None):
            raise GraphError(
                "no operation makes a stored tensor. Mark only the first version as stored, and give each "
                "later one the attribute updates."
            )

    @property
    def label(self) -> str:
        """What to call the node in front of a person."""
        return str(self.extra.get("name", self.id))


_DEFAULTS = {spec.name: spec.default for spec in fields(Node) if spec.name != "extra"}
ATTRIBUTES = tuple(_DEFAULTS)


def node_from_record(record: Mapping[str, Any]) -> Node:
    """Read a node's attributes as files and networkx hold them. Unknown ones are kept in `extra`."""
    known = {key: value for key, value in record.items() if key in _DEFAULTS and value is not None}
    extra = {key: value for key, value in record.items() if key not in _DEFAULTS}
    if "id" not in known:
        if extra.get("name") is None:
            raise GraphError(f"A node has neither 'id' nor 'name', only {list(record)}. Give it an id.")
        known["id"] = extra["name"]
    if "produced_by" in known or ("stored" in known and _is_true(known["stored"])):
        known.setdefault("cost_cpu", 0)
    for name, spelling in _OTHER_SPELLINGS.items():
        if name not in known:
            if spelling not in extra:
                given = [key for key, value in record.items() if value is not None]
                raise GraphError(
                    f"Node {known['id']!r} has no {name!r}, only {given}. Add it, or map your name "
                    "(attributes=, or convert --attribute)."
                )
            known[name] = extra.pop(spelling)
    return Node(**known, extra=extra)


def node_to_record(node: Node) -> dict[str, Any]:
    """The inverse of `node_from_record`, leaving out defaults."""
    values = vars(node)
    return {name: values[name] for name, default in _DEFAULTS.items() if values[name] != default} | dict(
        node.extra
    )


def read_id(value: object) -> NodeId:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise GraphError(f"{value!r} cannot be a node id. Use a string or an integer.")


def read_cost(name: str, value: object) -> float:
    number = _read_number(name, value, MAX_COST)
    return number if isinstance(number, int) else float(number)


def read_unit(value: object) -> float | None:
    if value is None:
        return None
    seconds = float(_read_number("seconds_per_cost", value, MAX_COST))
    if seconds < 1e-30:
        raise GraphError(f"seconds_per_cost is {value!r}. Give the length of one unit of cost, such as 1e-9.")
    return seconds


def read_bytes(name: str, value: object) -> int:
    number = _read_number(name, value, MAX_BYTES)
    if number != int(number):
        raise GraphError(f"{name} is {value!r}. Give a whole number of bytes.")
    return int(number)


def _read_number(name: str, value: Any, most: float) -> float | Decimal:
    number: float | Decimal
    if type(value) in (int, float):
        number = value
    elif isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        number = Decimal(value.strip())
        if value.strip().isdigit() and number <= most:
            number = int(number)
    elif isinstance(value, Real | Decimal) and not isinstance(value, bool):
        number = int(value) if isinstance(value, Integral) else float(value)
    else:
        raise GraphError(f"{name} is {value!r}, which is not a number. Write it as 1024 or 1.5e3.")
    if not 0 <= number <= most:  # also catches NaN
        raise GraphError(f"{name} is {value!r}. Give a number from 0 to {most:.3g}.")
    return number


def _is_true(value: object) -> bool:
    return _TRUTH.get(value.strip().lower(), False) if isinstance(value, str) else value == 1


def _read_flag(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_) or (isinstance(value, Real) and value in (0, 1)):
        return bool(value)
    if isinstance(value, str) and value.strip().lower() in _TRUTH:
        return _TRUTH[value.strip().lower()]
    raise GraphError(f"{name} is {value!r}. Write true or false.")
