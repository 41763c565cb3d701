"""`bench`: formulations x solvers over a built-in suite, or the user's graphs."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from itertools import product

from remat_opt._support.files import PathLike
from remat_opt._support.signals import interruptible
from remat_opt._support.units import Budget
from remat_opt.api.solve import pose
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import Graph
from remat_opt.core.problem import Problem, Rules, make_rules
from remat_opt.core.storage import Storage
from remat_opt.errors import GraphError, OptionError
from remat_opt.formulations import Formulation
from remat_opt.formulations.full import FullFormulation
from remat_opt.io.node_link import dumps
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.methods.table import METHODS, Choice, configured
from remat_opt.studies.standings import Benchmark
from remat_opt.studies.sweeps.cell import Cell
from remat_opt.studies.sweeps.grid import distinct, labels, listed, rules_for, solver_names, travelling
from remat_opt.studies.sweeps.table import Row
from remat_opt.studies.sweeps.workers import Workers

SUITE = (
    "vgg16",
    "mobilenet",
    "resnet50",
    "unet",
    "transformer:12",
    "transformer-7b",
    "lstm:32",
    "edge-vgg",
    "edge-resnet",
    "layered:100",
    "layered:500",
)
BUDGETS = ("80%", "60%")
TIME_LIMIT = 4.0


@interruptible
def bench(
    graphs: "GraphSource | Sequence[GraphSource] | None" = None,
    budgets: Sequence[Budget] | None = None,
    formulations: Sequence[str | Formulation] | None = None,
    solvers: Sequence[str] = ("highs",),
    *,
    objective: str | None = None,
    storage: Storage | str | None = None,
    constraints: Iterable[Constraint] | None = None,
    time_limit: float | None = None,
    gap: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    journal: PathLike | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Benchmark:
    """Solve each formulation, and then its LP relaxation, on each solver. The rest is as for `sweep`.

    graphs: the built-in suite by default.
    budgets: 80% and 60% by default.
    formulations: all by default. One that pages is run where there is a `storage` or the graph prices paging.
    objective: by default "energy" where all operations have a `cost_energy`, and otherwise "time".
    time_limit: seconds for each solve, and again for each relaxation; 4 by default.
    """
    pool = Workers(workers, executor, ray_address)
    limits = pool.limits(time_limit=TIME_LIMIT if time_limit is None else time_limit, gap=gap, seed=seed)
    common = make_rules(objective=objective or "time", storage=storage, constraints=constraints)
    chosen, names = _formulations(formulations), solver_names(solvers)
    sources = [f"example:{name}" for name in SUITE] if graphs is None else listed("graphs", graphs)
    loaded, asked = (
        [as_graph(source) for source in sources],
        listed("budgets", BUDGETS if budgets is None else budgets),
    )

    rows: list[Row] = []
    cells, refusals = [], {}
    for graph, name in zip(loaded, distinct([graph.name or "graph" for graph in loaded]), strict=True):
        text, rules = dumps(graph), common if objective else _default_rules(graph, common)
        labelled = zip(chosen, labels(chosen), strict=True)
        for budget, (formulation, label), solver in product(asked, labelled, names):
            own = rules_for(formulation, graph, rules)
            problem = pose(graph, budget, own, pages=formulation.pages)
            row = Row(graph=name, budget=problem.budget, asked=str(budget), method=label, solver=solver)
            if formulation.pages and formulations is None and not _prices_paging(problem):
                continue
            if (refusal := _refusal(formulation, problem)) is not None:
                refusals[len(rows)] = replace(row, status="refused", message=refusal)
            else:
                cells.append(
                    Cell(text, problem.budget, _unaided(formulation), solver, vars(own) | limits, relax=True)
                )
            rows.append(row)

    run = [row for position, row in enumerate(rows) if position not in refusals]
    filled = iter(pool.fill(run, cells, journal, progress))
    table = Benchmark(refusals.get(position) or next(filled) for position in range(len(rows)))
    if all(row.status in ("refused", "error") for row in table):
        raise OptionError(f"Nothing was measured. The first of {len(table)} cells says: {table[0].message}")
    return table


def _formulations(given: Sequence[str | Formulation] | None) -> list[Formulation]:
    if given is None:
        return [method for method in METHODS.values() if isinstance(method, Formulation)]
    chosen = []
    for method in map(configured, listed("formulations", given)):
        if not isinstance(method, Formulation):
            raise OptionError(
                f"{method.name!r} is a heuristic, and has no model to measure. Compare it with sweep."
            )
        chosen.append(method)
    return chosen


def _unaided(formulation: Formulation) -> Choice:
    """A borrowed plan or bound would hide the formulation's own work."""
    if not isinstance(formulation, FullFormulation):
        return travelling(formulation)
    unaided = copy(formulation)  # a subclass need not be one that `replace` can rebuild
    object.__setattr__(unaided, "borrow", False)
    return unaided


def _default_rules(graph: Graph, common: Rules) -> Rules:
    if any(node.cost_energy is None and not node.stored for node in graph.operations):
        return common
    return make_rules(objective="energy", storage=common.storage, constraints=common.constraints)


def _prices_paging(problem: Problem) -> bool:
    try:
        problem.require_transfer_costs()
    except GraphError:
        return False
    return True


def _refusal(formulation: Formulation, problem: Problem) -> str | None:
    """Why it does not take the problem, such as for its size."""
    try:
        formulation.check(problem)
    except (GraphError, OptionError) as error:
        return str(error)
    return None
