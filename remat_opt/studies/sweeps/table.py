"""The table that a sweep gives, its files, and its Pareto front."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, overload

from remat_opt._support.files import PathLike, require_writable, write_text
from remat_opt._support.reading import read_json
from remat_opt.core.result import Result
from remat_opt.errors import OptionError, PlanError, unknown
from remat_opt.studies.knee import knee_of

FORMAT = "remat-opt-sweep"
VERSION = 1
_FROM_RESULT = (
    "status",
    "cost",
    "base_cost",
    "peak_ram",
    "lower_bound",
    "bound_class",
    "gap",
    "seconds",
    "message",
)
_FROM_STATS = ("variables", "constraints", "build_seconds", "solve_seconds", "timed_out")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One cell. `asked` is the budget as it was given. A cell that failed has the status `error`."""

    graph: str
    budget: int
    asked: str
    method: str
    solver: str | None
    status: str = "error"
    cost: float | None = None
    base_cost: float | None = None
    overhead: float | None = None
    peak_ram: int | None = None
    lower_bound: float | None = None
    bound_class: str | None = None
    gap: float | None = None
    variables: int | None = None
    constraints: int | None = None
    build_seconds: float | None = None
    solve_seconds: float | None = None
    seconds: float | None = None
    message: str = ""
    covers: str | None = None  # the schedules that the status and the bound hold for
    lp_bound: float | None = None  # from `bench`, where the relaxation was solved in time
    timed_out: bool | None = None
    plan: Result | None = field(default=None, repr=False, compare=False)

    def _filled(self, plan: Result) -> "Row":
        values = {name: getattr(plan, name) for name in _FROM_RESULT}
        values |= {name: plan.stats.get(name) for name in _FROM_STATS}
        values |= {"covers": plan.covers and str(plan.covers), "lp_bound": plan.stats.get("relaxed")}
        return replace(
            self, **values, overhead=None if plan.overhead == math.inf else plan.overhead, plan=plan
        )


_COLUMNS = [spec.name for spec in fields(Row) if spec.name != "plan"]
_OPTIONAL = ("covers", "lp_bound", "timed_out")  # a file may lack these
_TYPES: dict[str, Any] = {
    spec.name: int | float | None if spec.type == float | None else spec.type for spec in fields(Row)
}


class Sweep(Sequence[Row]):
    """The rows of a sweep, by graph, then method, budget and solver."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = list(rows)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self._rows[index]

    def __repr__(self) -> str:
        return f"<Sweep of {len(self)} rows>"

    @property
    def graphs(self) -> list[str]:
        return list(dict.fromkeys(row.graph for row in self))

    def records(self) -> list[dict[str, Any]]:
        """Plain dictionaries, as `pandas.DataFrame` takes them, that also mark the front and its knee."""
        front = {id(row) for graph in self.graphs for row in self.pareto(graph)}
        knees = {id(self.knee(graph)) for graph in self.graphs}
        return [
            {
                **{name: getattr(row, name) for name in _COLUMNS},
                "pareto": id(row) in front,
                "knee": id(row) in knees,
            }
            for row in self
        ]

    def pareto(self, graph: str | None = None) -> list[Row]:
        """The plans of one graph that no other beats in both peak and cost, by rising peak."""
        front: list[Row] = []
        for row in sorted((row for row in self._of(graph) if row.cost is not None), key=_point):
            if not front or _point(row)[1] < _point(front[-1])[1]:
                front.append(row)
        return front

    def knee(self, graph: str | None = None) -> Row | None:
        """With the front's peak and cost each scaled to [0, 1], the plan nearest the origin."""
        return knee_of(self.pareto(graph), _point)

    def _of(self, graph: str | None) -> list[Row]:
        if graph is None and len(self.graphs) > 1:
            raise OptionError(f"The sweep has several graphs. Name one of: {', '.join(self.graphs)}.")
        if graph is not None and graph not in self.graphs:
            raise OptionError(unknown("graph", graph, self.graphs))
        return [row for row in self if graph in (None, row.graph)]

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "rows": self.records()}

    def save(self, path: PathLike) -> None:
        """Write .csv or .json, whole or not at all. `read_sweep` reads the JSON back, without the plans."""
        require_table_path(path)
        if Path(path).suffix.lower() == ".json":
            write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")
            return
        text = io.StringIO()
        writer = csv.DictWriter(text, [*_COLUMNS, "pareto", "knee"])
        writer.writeheader()
        writer.writerows({name: _as_text(value) for name, value in row.items()} for row in self.records())
        write_text(path, text.getvalue())


def require_table_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".csv", ".json"):
        raise OptionError(f"Cannot tell the format of {path}. End it in .csv or .json.")
    require_writable(path)


def read_sweep(path: PathLike) -> Sweep:
    """Read a sweep that was saved as JSON."""
    document = read_json(path, PlanError)
    if not isinstance(document, dict) or (document.get("format"), document.get("version")) != (
        FORMAT,
        VERSION,
    ):
        raise PlanError(
            f"{path} is not a sweep of version {VERSION}. Save one with `remat-opt sweep --output`."
        )
    try:
        rows = [
            {name: row[name] for name in _COLUMNS if name in row or name not in _OPTIONAL}
            for row in document["rows"]
        ]
    except (KeyError, TypeError) as error:
        raise PlanError(f"{path} has a row that cannot be read ({error}). Run the sweep again.") from None
    for number, row in enumerate(rows, start=1):
        for name, value in row.items():
            is_finite = not isinstance(value, int | float) or abs(value) < 1e300
            if not (isinstance(value, _TYPES[name]) and is_finite):
                raise PlanError(
                    f"{path}: row {number} has {value!r:.100} as its {name}. Run the sweep again."
                )
    return Sweep(Row(**row) for row in rows)


def _point(row: Row) -> tuple[float, float]:
    return row.peak_ram or 0, row.cost or 0


def _as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r"))
    return f"'{value}" if is_risky else value
