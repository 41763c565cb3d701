"""Reading constraints from their own file, or from a plan's."""

from dataclasses import MISSING, dataclass, fields
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt._support.reading import read_json
from remat_opt.constraints.built_in import Keep, Linear, MaxReruns, NeverPage, NeverRecompute, PhaseBudget
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import Graph
from remat_opt.core.limits import Limits
from remat_opt.core.selection import Matching, Selector
from remat_opt.errors import BudgetError, OptionError, PlanError, unknown

_TYPES = {kind.__name__: kind for kind in (NeverRecompute, NeverPage, Keep, MaxReruns, PhaseBudget, Linear)}
_EXAMPLE = '[{"type": "MaxReruns", "count": 20}]'


@dataclass(frozen=True)
class Own(Constraint):
    """Stands, in a plan that was read from a file, for a constraint that is the user's own code."""

    name: str

    def judge(self, graph: Graph, replay: Any) -> str | None:
        raise self._missing()

    def _limits(self, selector: Selector) -> Limits:
        raise self._missing()

    def _to_record(self) -> dict[str, Any]:
        return {"type": "own", "name": self.name}

    def _missing(self) -> PlanError:
        return PlanError(
            f"The plan was made under {self.name}, a constraint of your own whose code a file cannot hold. "
            "Say what to judge it by: simulate(..., constraints=[...]), or check --constraints FILE."
        )


def read_constraints(path: PathLike) -> list[Constraint]:
    """Read a JSON list of constraints, or those of a plan file."""
    content = read_json(path, OptionError)
    if isinstance(content, dict):
        content = content.get("constraints", [] if "steps" in content else [content])
    try:
        return from_records(content)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def from_records(records: Any) -> list[Constraint]:
    if not isinstance(records, list):
        raise OptionError(f"The constraints are not a list. Write them as in {_EXAMPLE}.")
    constraints = []
    for number, record in enumerate(records, start=1):
        try:
            constraints.append(_from_record(record))
        except (OptionError, BudgetError) as error:
            raise OptionError(f"Constraint {number}: {error}") from None
    return constraints


def _from_record(record: Any) -> Constraint:
    if not isinstance(record, dict) or not isinstance(record.get("type"), str):
        raise OptionError(f'It has no "type". Write constraints as in {_EXAMPLE}.')
    values = {name: value for name, value in record.items() if name != "type"}
    if record["type"] == "own":
        return _made(Own, values)
    if record["type"] not in _TYPES:
        raise OptionError(unknown("type", record["type"], _TYPES))
    return _made(_TYPES[record["type"]], {name: _read_field(name, value) for name, value in values.items()})


def _read_field(name: str, value: Any) -> Any:
    if name in ("reruns", "page_outs"):
        is_pairs = isinstance(value, list) and all(isinstance(x, list) and len(x) == 2 for x in value)
        if not is_pairs or any(isinstance(pick, list) for pick, _ in value):
            return value
        weights = {_read_pick(pick): weight for pick, weight in value}
        if len(weights) < len(value):
            raise OptionError(f"{name} gives one node two weights. Keep one.")
        return weights
    return [_read_pick(item) for item in value] if isinstance(value, list) else _read_pick(value)


def _read_pick(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():  # as some writers save every number
        return int(value)
    return _made(Matching, value) if isinstance(value, dict) else value


def _made(kind: Any, values: dict[str, Any]) -> Any:
    known = {spec.name: spec for spec in fields(kind)}
    for name in values.keys() - known.keys():
        raise OptionError(unknown(f"field of {kind.__name__},", name, known))
    for name, spec in known.items():
        if name not in values and spec.default is MISSING and spec.default_factory is MISSING:
            raise OptionError(f"{kind.__name__} has no {name!r}. Add it.")
    return kind(**values)
