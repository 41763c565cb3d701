"""One cell of a sweep, as it travels to a worker and back."""

import dataclasses
import hashlib
import math
import warnings
from functools import cache
from typing import Any, NamedTuple

from remat_opt.api.model import build_model
from remat_opt.api.solve import solve
from remat_opt.constraints import MaxReruns
from remat_opt.core.graph import Graph
from remat_opt.core.problem import Rules
from remat_opt.core.result import Result
from remat_opt.core.schedule import Schedule
from remat_opt.examples import chain
from remat_opt.io import node_link

Outcome = dict[str, Any]  # {"plan": a plan file's content} or {"error": what went wrong}


class Cell(NamedTuple):
    """Plain data, but for a method, storage or constraint that the user configured."""

    graph: str  # node-link JSON
    budget: int
    method: Any
    solver: str | None
    options: dict[str, Any]
    relax: bool = False  # a benchmark's cell, which also solves the LP

    @property
    def key(self) -> str:
        """The same for the same work, in any process and however many cores there are."""
        options = sorted(
            (name, value)
            for name, value in self.options.items()
            if name != "threads" and value != () and (name, value) != ("channels", None)
        )
        fields = getattr(self.method, "__dict__", {}).values()
        schedules = [
            list(field) for field in fields if isinstance(field, Schedule)
        ]  # their repr is a summary
        # An option that a repr leaves out counts only where it is set, so that older journals still match.
        specs = dataclasses.fields(self.method) if dataclasses.is_dataclass(self.method) else ()
        unshown = [
            (s.name, x) for s in specs if not s.repr and (x := getattr(self.method, s.name)) != s.default
        ]
        return hashlib.sha256(
            repr((*self[:4], options, schedules, *unshown, *["relax"] * self.relax)).encode()
        ).hexdigest()[:32]


def failure(error: BaseException) -> Outcome:
    return {"error": f"{type(error).__name__}: {error}"}


def run_cell(cell: Cell) -> Outcome:
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when the user's graph was read
            graph = Graph._from_records(*node_link.parse(cell.graph)[0])
        if cell.relax:
            plan = _measure(graph, cell).to_dict()
        else:
            plan = solve(graph, cell.budget, cell.method, solver=cell.solver, **cell.options).to_dict()
    except Exception as error:  # a cell that fails must not take the sweep with it
        return failure(error)
    plan["stats"] = {name: value for name, value in plan["stats"].items() if not isinstance(value, list)}
    return {"plan": plan}


def _measure(graph: Graph, cell: Cell) -> Result:
    _warm_up(cell.solver, bool(cell.options["constraints"]))
    limits = dict(cell.options)
    rules = {spec.name: limits.pop(spec.name) for spec in dataclasses.fields(Rules)}
    model = build_model(graph, cell.budget, cell.method, **rules)
    plan = model.solve(cell.solver, **limits)
    if plan.interrupted or plan.status == "infeasible":
        return plan
    relaxation = model.relax(cell.solver, time_limit=limits["time_limit"])
    bound = relaxation.lower_bound if relaxation.status == "optimal" else None
    return dataclasses.replace(
        plan, stats={**plan.stats, "relaxed": bound}, interrupted=relaxation.interrupted
    )


@cache
def _warm_up(solver: str | None, has_constraints: bool) -> None:
    """Load the kernels and the solver, so that no measurement pays for it."""
    solve(chain(4), 3, "search", work_limit=0.01, constraints=[MaxReruns(9)] * has_constraints)
    solve(chain(4), 3, "rounding", solver=solver, time_limit=math.inf)
