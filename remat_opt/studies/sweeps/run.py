"""`sweep`."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import product
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt._support.units import Budget, require_number
from remat_opt.core.bound import is_proven
from remat_opt.core.constraint import Constraint
from remat_opt.core.problem import make_rules
from remat_opt.core.result import PLAN_FIELDS, Result
from remat_opt.core.storage import Storage
from remat_opt.engine.settings import DEFAULT_GAP, Settings
from remat_opt.errors import OptionError, ProofWarning, unknown
from remat_opt.io.node_link import dumps
from remat_opt.io.plans import result_from_dict
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.methods.table import METHODS, Choice, Configured, configured, method_for
from remat_opt.solvers import Solver
from remat_opt.studies.sweeps.cell import Cell, Outcome
from remat_opt.studies.sweeps.executors import run_locally, run_on_ray
from remat_opt.studies.sweeps.journal import Journal
from remat_opt.studies.sweeps.table import Row, Sweep

_EXECUTORS = ("local", "ray")


def sweep(
    graphs: "GraphSource | Sequence[GraphSource]",
    budgets: Sequence[Budget],
    methods: Sequence[Choice] | None = None,
    solvers: Sequence[str] = ("highs",),
    *,
    reorder: bool = False,
    objective: str = "time",
    max_slowdown: float | None = None,
    storage: Storage | str | None = None,
    overlap: bool | None = None,
    constraints: Iterable[Constraint] | None = None,
    time_limit: float | None = None,
    gap: float | None = None,
    seed: int | None = None,
    work_limit: float | None = None,
    workers: int | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    journal: PathLike | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Sweep:
    """Solve every combination in worker processes. The limits are those of each cell.

    journal: a file to which each cell is saved as it finishes. Cells already in it are not run again.
    progress: called with the number of cells done and their total.
    """
    if executor not in _EXECUTORS:
        raise OptionError(unknown("executor", executor, _EXECUTORS))
    if ray_address is not None and executor != "ray":
        raise OptionError("ray_address is for Ray. Add executor='ray' (--executor ray).")
    require_number("workers", workers, least=1, whole=True)
    cores = os.cpu_count() or 1
    workers = workers or cores
    rules = vars(make_rules(reorder, objective, max_slowdown, storage, overlap, constraints))
    limits: dict[str, Any] = {"time_limit": time_limit, "gap": gap, "seed": seed, "work_limit": work_limit}
    Settings(**limits)
    limits["threads"] = None if 2 * workers <= cores and executor == "local" else 1
    chosen = [configured(method, storage) for method in _listed("methods", methods or [None])]
    solver_names = _solver_names(solvers) if any(method_for(method).uses_solver for method in chosen) else []

    loaded = [as_graph(graph) for graph in _listed("graphs", graphs)]
    rows, cells = [], []
    for graph, name in zip(loaded, _distinct([graph.name or "graph" for graph in loaded]), strict=True):
        text = dumps(graph)
        labelled = zip(chosen, _distinct([method.name for method in chosen]), strict=True)
        for (method, label), budget in product(labelled, _listed("budgets", budgets)):
            own_rules = rules if method_for(method).takes_storage else {**rules, "storage": None}
            for solver in solver_names if method_for(method).uses_solver else [None]:
                cells.append(
                    Cell(text, graph.budget_bytes(budget), _plain(method), solver, own_rules | limits)
                )
                rows.append(
                    Row(graph=name, budget=cells[-1].budget, asked=str(budget), method=label, solver=solver)
                )

    outcomes = _run(cells, Journal(journal), executor, workers, ray_address, progress)
    plans = [result_from_dict(outcome["plan"]) if "plan" in outcome else None for outcome in outcomes]
    plans = [plan and replace(plan, constraints=rules["constraints"]) for plan in plans]  # with their code
    for plan in plans:
        if plan is not None and plan.stats.get("contradictions"):  # a worker's warning reaches nobody
            warnings.warn(plan.message, ProofWarning, stacklevel=2)
    _carry_upwards(rows, plans, DEFAULT_GAP if gap is None else gap)
    return Sweep(
        row._filled(plan) if plan else replace(row, message=outcome["error"])
        for row, plan, outcome in zip(rows, plans, outcomes, strict=True)
    )


def _run(
    cells: list[Cell],
    journal: Journal,
    executor: str,
    workers: int,
    ray_address: str | None,
    progress: Callable[[int, int], object] | None,
) -> list[Outcome]:
    keys = [cell.key for cell in cells]
    outcomes = dict(journal.finished)
    todo = {key: cell for key, cell in zip(keys, cells, strict=True) if key not in outcomes}
    order, work = list(todo), list(todo.values())
    report = progress or (lambda done, total: None)
    report(len(cells) - len(work), len(cells))
    if work:
        running = run_on_ray(work, workers, ray_address) if executor == "ray" else run_locally(work, workers)
        with closing(running):
            for count, (position, outcome) in enumerate(running, start=1):
                if outcome.get("plan", {}).get("interrupted"):  # the worker saw the Ctrl-C first
                    raise KeyboardInterrupt
                outcomes[order[position]] = outcome
                journal.add(order[position], outcome)
                report(len(cells) - len(work) + count, len(cells))
    return [outcomes[key] for key in keys]


def _carry_upwards(rows: list[Row], plans: list[Result | None], gap: float) -> None:
    """A plan fits every larger budget, so the adaptive forms never show a higher cost there."""
    cheapest: dict[tuple[str, str, str | None], Result] = {}
    for position in sorted(range(len(rows)), key=lambda position: rows[position].budget):
        plan, row = plans[position], rows[position]
        if plan is None or plan.method not in ("adaptive", "adaptive-offload"):
            continue
        series = (row.graph, row.method, row.solver)
        earlier = cheapest.get(series)
        if (
            earlier is not None
            and earlier.cost is not None
            and (plan.cost is None or earlier.cost < plan.cost)
        ):
            carried = {name: getattr(earlier, name) for name in PLAN_FIELDS}
            plan = replace(plan, **carried, found_by="a smaller budget", message="")
            proven = is_proven(plan.cost, plan.lower_bound, gap)
            plans[position] = plan = replace(plan, status="optimal" if proven else "feasible")
        cheapest[series] = plan


def _listed(name: str, given: Any) -> list[Any]:
    many = isinstance(given, Sequence) and not isinstance(given, str)
    items = list(given) if many or hasattr(given, "__array__") or hasattr(given, "__next__") else [given]
    if not items:
        raise OptionError(f"The sweep has no {name}. Give at least one.")
    return items


def _solver_names(solvers: Sequence[str]) -> list[Any]:
    names = _listed("solvers", solvers)
    for name in names:
        if not isinstance(name, str):
            raise OptionError("A solver object cannot be sent to a worker. Give its name.")
        Solver(name)  # an unknown or missing one is refused before any work
    return names


def _plain(method: Configured) -> Choice:
    """A method with its default options travels as its name."""
    return method.name if METHODS.get(method.name) == method else method


def _distinct(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        seen[name] += 1
        labels.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return labels
