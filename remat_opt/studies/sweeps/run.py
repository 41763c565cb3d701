"""`sweep`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product

from remat_opt._support.files import PathLike
from remat_opt._support.signals import interruptible
from remat_opt._support.units import Budget
from remat_opt.core.bound import is_proven
from remat_opt.core.constraint import Constraint
from remat_opt.core.problem import make_rules
from remat_opt.core.result import PLAN_FIELDS, Result
from remat_opt.core.storage import Storage
from remat_opt.engine.settings import DEFAULT_GAP
from remat_opt.io.node_link import dumps
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.methods.table import Choice, configured, method_for
from remat_opt.studies.sweeps.cell import Cell
from remat_opt.studies.sweeps.grid import distinct, labels, listed, rules_for, solver_names, travelling
from remat_opt.studies.sweeps.table import Row, Sweep
from remat_opt.studies.sweeps.workers import Workers


@interruptible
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
    channels: int | None = None,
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

    journal: a file to which each cell is saved as it finishes. Cells already in it are not run again,
        unless they use code of your own, or remat_opt or the solver has changed.
    progress: called with the number of cells done and their total.
    """
    pool = Workers(workers, executor, ray_address)
    limits = pool.limits(time_limit=time_limit, gap=gap, seed=seed, work_limit=work_limit)
    rules = make_rules(reorder, objective, max_slowdown, storage, overlap, constraints, channels)
    # A storage alone is for the offload forms, and leaves the search as a baseline that does not page.
    chosen = [
        configured(method, rules.offloads if method is None else channels)
        for method in listed("methods", methods or [None])
    ]
    names = solver_names(solvers) if any(method_for(method).uses_solver for method in chosen) else []

    loaded = [as_graph(graph) for graph in listed("graphs", graphs)]
    rows, cells = [], []
    for graph, name in zip(loaded, distinct([graph.name or "graph" for graph in loaded]), strict=True):
        text = dumps(graph)
        labelled = zip(chosen, labels(chosen), strict=True)
        for (method, label), budget in product(labelled, listed("budgets", budgets)):
            own_rules = vars(rules_for(method, graph, rules))
            for solver in names if method_for(method).uses_solver else [None]:
                cells.append(
                    Cell(text, graph.budget_bytes(budget), travelling(method), solver, own_rules | limits)
                )
                rows.append(
                    Row(graph=name, budget=cells[-1].budget, asked=str(budget), method=label, solver=solver)
                )

    rows = pool.fill(rows, cells, journal, progress)
    plans = [row.plan for row in rows]
    _carry_upwards(rows, plans, DEFAULT_GAP if gap is None else gap)
    return Sweep(row._filled(plan) if plan else row for row, plan in zip(rows, plans, strict=True))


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
