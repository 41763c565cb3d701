"""One cell of a sweep, as it travels to a worker and back."""

import hashlib
from typing import Any, NamedTuple

from remat_opt.api.solve import solve
from remat_opt.core.graph import Graph
from remat_opt.core.schedule import Schedule
from remat_opt.io import node_link

Outcome = dict[str, Any]  # {"plan": a plan file's content} or {"error": what went wrong}


class Cell(NamedTuple):
    """Plain data, but for a method, storage or constraint that the user configured."""

    graph: str  # node-link JSON
    budget: int
    method: Any
    solver: str | None
    options: dict[str, Any]

    @property
    def key(self) -> str:
        """The same for the same work, in any process and however many cores there are."""
        options = sorted(
            (name, value) for name, value in self.options.items() if name != "threads" and value != ()
        )
        fields = getattr(self.method, "__dict__", {}).values()
        schedules = [
            list(field) for field in fields if isinstance(field, Schedule)
        ]  # their repr is a summary
        return hashlib.sha256(repr((*self[:4], options, schedules)).encode()).hexdigest()[:32]


def failure(error: BaseException) -> Outcome:
    return {"error": f"{type(error).__name__}: {error}"}


def run_cell(cell: Cell) -> Outcome:
    try:
        graph = Graph._from_records(*node_link.parse(cell.graph))
        plan = solve(graph, cell.budget, cell.method, solver=cell.solver, **cell.options).to_dict()
    except Exception as error:  # a cell that fails must not take the sweep with it
        return failure(error)
    plan["stats"] = {name: value for name, value in plan["stats"].items() if not isinstance(value, list)}
    return {"plan": plan}
