"""`solve`: any method in one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from remat_opt._support.clock import Clock, OutOfTime, enforcing
from remat_opt._support.signals import interruptible
from remat_opt._support.units import Budget
from remat_opt.core.constraint import Constraint
from remat_opt.core.problem import Problem, Rules, make_rules
from remat_opt.core.result import Result
from remat_opt.core.storage import Storage
from remat_opt.engine.method import Method
from remat_opt.engine.progress import Progress
from remat_opt.engine.session import Session
from remat_opt.engine.settings import Settings
from remat_opt.errors import OptionError, unknown
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.methods.list_order import InListOrder
from remat_opt.methods.table import Choice, method_for
from remat_opt.solvers import Solver


@interruptible
def solve(
    graph: GraphSource,
    budget: Budget,
    method: Choice = None,
    *,
    solver: object = None,
    order: str = "given",
    reorder: bool = False,
    objective: str = "time",
    max_slowdown: float | None = None,
    storage: Storage | str | None = None,
    overlap: bool | None = None,
    channels: int | None = None,
    constraints: Iterable[Constraint] | None = None,
    time_limit: float | None = None,
    gap: float | None = None,
    threads: int | None = None,
    seed: int | None = None,
    work_limit: float | None = None,
    warm_start: Iterable[Sequence[Any]] | None = None,
    options: Mapping[str, Any] | None = None,
    progress: Callable[[Progress], object] | None = None,
) -> Result:
    """Plan with any formulation or heuristic. The arguments are those of `build_model` and `Model.solve`.

    order: "list" first puts the operations in list order, which makes the plan one under `reorder`.
    """
    settings = Settings(
        solver=solver,
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        seed=seed,
        work_limit=work_limit,
        warm_start=warm_start,
        options=options,
        progress=progress,
    )
    graph = as_graph(graph)
    clock = Clock(settings.seconds)
    rules = make_rules(reorder, objective, max_slowdown, storage, overlap, constraints, channels)
    if order not in ("given", "list"):
        raise OptionError(unknown("order", order, ("given", "list")))
    chosen = method_for(method, rules.offloads)
    problem = pose(graph, budget, rules, clock, pages=chosen.pages)
    if order == "list":
        chosen = InListOrder(chosen, reorder=problem.rules.reorder)
    return new_session(problem, chosen, settings, clock).run()


def new_session(problem: Problem, method: Method, settings: Settings, clock: Clock) -> Session:
    if settings.solver is not None and not method.uses_solver:
        Solver(settings.solver)  # a heuristic calls none, but a misspelt one is still a mistake
    return Session(problem, method, settings, clock)


def pose(
    graph: GraphSource, budget: Budget, rules: Rules, clock: Clock | None = None, *, pages: bool
) -> Problem:
    graph = as_graph(graph)
    problem = Problem(graph, graph.budget_bytes(budget), rules.settled(graph, pages=pages))
    # Missing data and unknown nodes are refused here, not in the middle of a solve.
    _ = problem.prices
    with suppress(OutOfTime), enforcing(clock):  # the session then finds that it has no time
        _ = problem.limits
    return problem
