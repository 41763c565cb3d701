"""The result of a solve, which is also the plan file."""

import html
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, get_args

from remat_opt.errors import OptionError, PlanError
from remat_opt.files import PathLike, write_text
from remat_opt.problem import Rules, make_rules, overhead, relative_gap
from remat_opt.reading import read_json
from remat_opt.schedule import Schedule
from remat_opt.storage import Storage
from remat_opt.units import format_bytes, format_cost

Status = Literal["optimal", "feasible", "infeasible", "no_solution"]

FORMAT = "remat-opt-plan"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    """A plan and what is proven about it. Without a plan, `schedule`, `cost` and `peak_ram` are None.

    `lower_bound` holds for the schedules of `bound_class`. `found_by` names the part of the method
    that produced the schedule, and `stats` holds sizes, times and whatever else the method reports.
    """

    status: Status
    budget: int | None
    cost: float | None = None
    peak_ram: int | None = None
    lower_bound: float | None = None
    bound_class: str | None = None
    objective: str = "time"
    reorder: bool = False
    max_slowdown: float | None = None
    storage: Storage | None = None
    overlap: bool = False
    base_cost: float | None = None
    compute_cost: float | None = None
    paging_cost: float | None = None
    message: str = ""
    method: str | None = None
    solver: str | None = None
    found_by: str | None = None
    seconds: float | None = None
    interrupted: bool = False
    graph_name: str = ""
    fingerprint: str | None = None
    stats: Mapping[str, Any] = field(default_factory=dict, repr=False)
    schedule: Schedule | None = None

    @property
    def overhead(self) -> float | None:
        """The cost above `base_cost`, as a fraction of it."""
        return None if self.cost is None or self.base_cost is None else overhead(self.cost, self.base_cost)

    @property
    def gap(self) -> float | None:
        """The cost above `lower_bound`, as a fraction of the cost."""
        if self.cost is None or self.lower_bound is None:
            return None
        return relative_gap(self.cost, self.lower_bound)

    @property
    def _rules(self) -> Rules:
        return make_rules(self.reorder, self.objective, self.max_slowdown, self.storage, self.overlap)

    def to_dict(self) -> dict[str, Any]:
        """The content of the plan file, as plain data."""
        record = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.name != "schedule"}
        return {
            "format": FORMAT,
            "version": VERSION,
            **record,
            "overhead": self.overhead if self.base_cost else None,
            "gap": self.gap,
            "storage": None if self.storage is None else asdict(self.storage),
            "stats": dict(self.stats),
            "steps": [list(step) for step in self.schedule or ()],
        }

    def save(self, path: PathLike) -> None:
        """Write the plan file, whole or not at all. `read_plan` brings it back."""
        write_text(path, json.dumps(self.to_dict(), allow_nan=False) + "\n")

    def _summary(self) -> list[tuple[str, str]]:
        """Labelled lines in human units."""
        lines: list[tuple[str, str]] = [("status", self.status)]
        if self.peak_ram is not None:
            lines.append(("peak RAM", format_bytes(self.peak_ram)))
        if self.budget is not None:
            lines.append(("budget", format_bytes(self.budget)))
        if self.overhead is not None:
            lines.append(("overhead", f"{self.overhead:.3%}"))
        if self.cost is not None:
            paging = f", of which paging {format_cost(self.paging_cost)}" if self.paging_cost else ""
            lines.append((f"cost ({self.objective})", format_cost(self.cost) + paging))
        if self.lower_bound is not None:
            gap = "" if self.gap is None else f", gap {self.gap:.3%}"
            lines.append(("lower bound", f"{format_cost(self.lower_bound)} ({self.bound_class}){gap}"))
        elif self.cost is not None:
            lines.append(("lower bound", "none"))
        if self.method is not None:
            solver = f" on {self.solver}" if self.solver else ""
            part = f", found by {self.found_by}" if self.found_by not in (None, self.method) else ""
            lines.append(("method", f"{self.method}{solver}{part}, {self.seconds or 0:.2f} s"))
        return [*lines, ("note", self.message)] if self.message else lines

    def _repr_html_(self) -> str:
        cells = (f"<tr><th>{label}</th><td>{html.escape(text)}</td></tr>" for label, text in self._summary())
        return f"<table><caption>{html.escape(self.graph_name)}</caption>{''.join(cells)}</table>"

    def __str__(self) -> str:
        return "\n".join(f"{label:<14}{text}" for label, text in self._summary())


_NUMBERS = ("cost", "lower_bound", "max_slowdown", "base_cost", "compute_cost", "paging_cost", "seconds")
_TEXTS = ("bound_class", "objective", "message", "method", "solver", "found_by", "graph_name", "fingerprint")
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_NUMBERS, (float, int)),
    **dict.fromkeys(_TEXTS, (str,)),
    **dict.fromkeys(("budget", "peak_ram"), (int,)),
    **dict.fromkeys(("reorder", "overlap", "interrupted"), (bool,)),
    **dict.fromkeys(("storage", "stats"), (dict,)),
}


def read_plan(path: PathLike) -> Result:
    """Read a plan file. Its figures are as saved; `simulate` judges them against a graph."""
    record = read_json(path, PlanError)
    try:
        return result_from_dict(record)
    except (PlanError, OptionError) as error:
        raise PlanError(f"{path}: {error}") from None


def result_from_dict(record: Any) -> Result:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise PlanError(f'Not a plan file: it lacks "format": "{FORMAT}". Make one with `remat-opt solve`.')
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise PlanError(f"The plan's version is {version!r}. It should be {VERSION}.")
    if version > VERSION:
        raise PlanError(
            f"The plan has version {version}, and this release reads {VERSION}. Upgrade remat-opt."
        )
    status = record.get("status", "feasible")
    if status not in get_args(Status):
        raise PlanError(f"The plan's status is {status!r}. It should be one of {get_args(Status)}.")
    values = {name: record[name] for name in _TYPES if record.get(name) is not None}
    for name, value in values.items():
        is_number = int in _TYPES[name]
        if type(value) not in _TYPES[name] or (is_number and not 0 <= value < 1e300):
            kind = "a number of at least 0" if is_number else f"a {_TYPES[name][0].__name__}"
            raise PlanError(f"The plan's {name} is {value!r}. It should be {kind}.")
    if "storage" in values:
        try:
            values["storage"] = Storage(**values["storage"])
        except TypeError as error:
            raise PlanError(f"The plan's storage cannot be read ({error}). Solve again.") from None
    rules = make_rules(**{spec.name: values.pop(spec.name) for spec in fields(Rules) if spec.name in values})
    steps, has_plan = record.get("steps"), status in ("optimal", "feasible")
    if not isinstance(steps, list) and (has_plan or steps is not None):
        raise PlanError('The plan has no list of "steps". Solve again.')
    schedule = Schedule(steps or ()) if has_plan or steps else None
    return Result(
        status=status, budget=values.pop("budget", None), schedule=schedule, **vars(rules), **values
    )
