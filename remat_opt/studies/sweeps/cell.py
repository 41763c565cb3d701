"""One cell of a sweep, as it travels to a worker and back."""

import dataclasses
import json
import math
import shutil
import uuid
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyomo.version

from remat_opt._support.checked import digest, source_digest
from remat_opt.api.model import build_model
from remat_opt.api.solve import solve
from remat_opt.constraints import MaxReruns
from remat_opt.core.graph import Graph
from remat_opt.core.problem import Rules
from remat_opt.core.result import Result
from remat_opt.core.schedule import Schedule
from remat_opt.examples import chain
from remat_opt.io import node_link
from remat_opt.solvers import SOLVERS

# {"source": the digest of the worker's package, "plan": a plan file's content} or {"error": what went wrong}
Outcome = dict[str, Any]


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
        """The same for the same work, in any process and however many cores there are.

        Nothing can show that a user's code does what it did before, so a cell with any never has a key twice.
        """
        options = sorted((name, value) for name, value in self.options.items() if name != "threads")
        try:
            work = _as_data([self.budget, self.method, self.solver, options, self.relax])
        except _UsersCode:
            return uuid.uuid4().hex
        return digest(self.graph, json.dumps(work), *_versions(self.solver))


class _UsersCode(Exception):
    """A value is neither plain data nor of one of the package's own classes."""


def _as_data(value: Any) -> Any:
    kind = type(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return _as_data(value.tolist())
    if isinstance(value, list | tuple | dict | Schedule):
        return [_as_data(item) for item in (value.items() if isinstance(value, dict) else value)]
    if dataclasses.is_dataclass(kind) and kind.__module__.startswith("remat_opt."):
        fields = {spec.name: _as_data(getattr(value, spec.name)) for spec in dataclasses.fields(kind)}
        return {f"{kind.__module__}.{kind.__qualname__}": fields}
    raise _UsersCode


@cache
def _versions(solver: str | None) -> tuple[str, ...]:
    """A later solver may be faster, or mend a false proof. `auto`, or a name of Pyomo's, may be any."""
    if solver is None:
        return (np.__version__,)
    adapters = [SOLVERS[solver.lower()]] if solver.lower() in SOLVERS else SOLVERS.values()
    found = [np.__version__, pyomo.version.version]
    for module in filter(None, (adapter.module for adapter in adapters)):
        found += [package.version for package in metadata.distributions(name=module)]
    programs = (shutil.which(name) for name in (solver, *(x.program for x in adapters)) if name)
    return (*found, *(digest(Path(program).read_bytes()) for program in programs if program))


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
    return {"source": source_digest(), "plan": plan}


def _measure(graph: Graph, cell: Cell) -> Result:
    _warm_up(cell.solver, bool(cell.options["constraints"]))
    limits = dict(cell.options)
    rules = {spec.name: limits.pop(spec.name) for spec in dataclasses.fields(Rules)}
    model = build_model(graph, cell.budget, cell.method, **rules)
    plan = model.solve(cell.solver, **limits)
    if plan.status == "infeasible":
        return plan
    relaxation = model.relax(cell.solver, time_limit=limits["time_limit"])
    bound = relaxation.lower_bound if relaxation.status == "optimal" else None
    return dataclasses.replace(plan, stats={**plan.stats, "relaxed": bound})


@cache
def _warm_up(solver: str | None, has_constraints: bool) -> None:
    """Load the kernels and the solver, so that no measurement pays for it."""
    solve(chain(4), 3, "search", work_limit=0.01, constraints=[MaxReruns(9)] * has_constraints)
    solve(chain(4), 3, "rounding", solver=solver, time_limit=math.inf)
