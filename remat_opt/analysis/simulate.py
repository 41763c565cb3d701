"""Judging a schedule or a saved plan against a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from remat_opt._support.units import Budget
from remat_opt.core.constraint import Constraint
from remat_opt.core.problem import NO_BUDGET, Problem, make_rules
from remat_opt.core.result import Result
from remat_opt.core.schedule import as_schedule
from remat_opt.core.storage import Storage
from remat_opt.errors import PlanError
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.simulator import Replay, replay


def simulate(
    graph: GraphSource,
    schedule: Iterable[Sequence[Any]] | Result,
    budget: Budget | None = None,
    *,
    reorder: bool | None = None,
    objective: str | None = None,
    max_slowdown: float | None = None,
    storage: Storage | str | None = None,
    overlap: bool | None = None,
    channels: int | None = None,
    constraints: Iterable[Constraint] | None = None,
) -> Replay:
    """Replay a schedule: its validity, cost, peak and RAM timeline. With no budget, any peak is valid.

    Given a `Result`, it takes that plan's own budget, rules and constraints, except for those passed here.
    """
    graph = as_graph(graph)
    given = {
        "reorder": reorder,
        "objective": objective,
        "max_slowdown": max_slowdown,
        "storage": storage,
        "overlap": overlap,
        "channels": channels,
        "constraints": constraints,
    }
    rules: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if isinstance(schedule, Result):
        plan = schedule
        if plan.fingerprint not in (None, graph.fingerprint):
            raise PlanError(
                f"The plan was made for another graph ({plan.graph_name or 'unnamed'}), or this one has "
                "changed since. Solve again for this graph."
            )
        if plan._unit_assumed and plan.storage is not None and graph.seconds_per_cost is not None:
            plan = replace(plan, storage=replace(plan.storage, seconds_per_cost=None))
        retimed = overlap is not None or channels is not None  # either replaces both of the plan's
        rules = vars(plan._rules) | ({"overlap": None, "channels": None} if retimed else {}) | rules
        budget = plan.budget if budget is None else budget
        schedule = plan.schedule or ()
    limit = NO_BUDGET if budget is None else graph.budget_bytes(budget)
    steps = as_schedule(schedule)
    problem = Problem(graph, limit, make_rules(**rules))
    _ = problem.limits  # a constraint that does not suit the graph is refused, whatever the schedule
    return replay(problem, steps)
