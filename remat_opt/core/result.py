"""The result of a solve, and its form as a plan file."""

import html
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from remat_opt._support.files import PathLike, write_text
from remat_opt._support.units import format_bytes, format_cost
from remat_opt.core.bound import ScheduleClass, relative_gap
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import NodeId
from remat_opt.core.problem import Rules, make_rules, overhead
from remat_opt.core.schedule import Schedule
from remat_opt.core.storage import Storage
from remat_opt.core.timing import Timing

Status = Literal["optimal", "feasible", "infeasible", "no_solution"]
# Those that a replay gives.
PLAN_FIELDS = (
    "schedule",
    "cost",
    "compute_cost",
    "paging_cost",
    "peak_ram",
    "timing",
    "one_channel_time",
    "resident",
    "bytes_read",
    "bytes_written",
)

FORMAT = "remat-opt-plan"
VERSION = 4  # 2 adds constraints, 3 channels, and 4 stored tensors


@dataclass(frozen=True, kw_only=True)
class Result:
    """A plan and what is proven about it. Without a plan, `schedule`, `cost` and `peak_ram` are None.

    `status` and `lower_bound` hold for the schedules that `covers` describes. It is None for a file
    that does not state it. `found_by` names the part of the method that produced the schedule, and
    `bound_by` the one that proved the bound. `stats` holds sizes, times and whatever else the method reports.
    `timing` splits the plan's time. Under `overlap` that is idealised, and `one_channel_time` is real.
    `resident` holds the stored tensors that stay in RAM from one step to the next, and `bytes_read` and
    `bytes_written` are what one step pages in and out.
    """

    status: Status
    budget: int | None
    cost: float | None = None
    peak_ram: int | None = None
    lower_bound: float | None = None
    covers: ScheduleClass | None = None
    objective: str = "time"
    reorder: bool = False
    max_slowdown: float | None = None
    storage: Storage | None = None
    overlap: bool = False
    constraints: tuple[Constraint, ...] = ()
    channels: int | None = None
    base_cost: float | None = None
    compute_cost: float | None = None
    paging_cost: float | None = None
    timing: Timing | None = None
    one_channel_time: float | None = None
    resident: tuple[NodeId, ...] = field(default=(), repr=False)
    bytes_read: int | None = None
    bytes_written: int | None = None
    message: str = ""
    method: str | None = None
    solver: str | None = None
    found_by: str | None = None
    bound_by: str | None = None
    seconds: float | None = None
    interrupted: bool = False
    graph_name: str = ""
    fingerprint: str | None = None
    stats: Mapping[str, Any] = field(default_factory=dict, repr=False)
    schedule: Schedule | None = None
    # What only a file says: the order of its bound, where it has no `covers`; and that its storage's unit
    # of one second was nobody's word, so that a graph's own unit counts instead.
    _order_alone: str | None = field(default=None, repr=False)
    _unit_assumed: bool = field(default=False, repr=False)

    @property
    def bound_class(self) -> str | None:
        """The order of the schedules that the status and the bound hold for."""
        return self._order_alone if self.covers is None else self.covers.order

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
        return make_rules(**{spec.name: getattr(self, spec.name) for spec in fields(Rules)})

    def to_dict(self) -> dict[str, Any]:
        """The content of the plan file, as plain data."""
        names = [spec.name for spec in fields(self) if not spec.name.startswith("_")]
        record = {name: getattr(self, name) for name in names if name != "schedule"}
        return {
            "format": FORMAT,
            "version": VERSION,
            **record,
            "overhead": self.overhead if self.base_cost else None,
            "gap": self.gap,
            "bound_class": self.bound_class,
            "covers": None if self.covers is None else asdict(self.covers),
            "timing": None if self.timing is None else self.timing._asdict(),
            "storage": None if self.storage is None else asdict(self.storage),
            "resident": list(self.resident),
            "unit_assumed": self._unit_assumed,
            "constraints": [constraint._to_record() for constraint in self.constraints],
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
            is_split_below = self.channels and self.objective == "time"
            lines.append((f"cost ({self.objective})", format_cost(self.cost) + paging * (not is_split_below)))
        if self.channels and self.timing is not None:
            lines.append(("time", self.timing._on(self.channels)))
        if self.bytes_read or self.bytes_written:
            read, written = format_bytes(self.bytes_read or 0), format_bytes(self.bytes_written or 0)
            lines.append(("transfers", f"{read} read, {written} written"))
        if self.resident:
            lines.append(("resident", f"{len(self.resident):,} of the stored tensors, between steps"))
        if self.lower_bound is not None:
            gap = "" if self.gap is None else f", gap {self.gap:.3%}"
            gap += f", by {self.bound_by}" * (self.bound_by not in (None, self.method, "base cost"))
            lines.append(
                ("lower bound", f"{format_cost(self.lower_bound)} ({self.covers or self.bound_class}){gap}")
            )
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
