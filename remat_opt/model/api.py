"""`build_model` and `solve`."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyomo.environ as pyo

from remat_opt.baselines.base import Baseline
from remat_opt.clock import Clock
from remat_opt.errors import OptionError, unknown
from remat_opt.files import PathLike, replacing
from remat_opt.formulations import Formulation
from remat_opt.graph import Graph
from remat_opt.model.driver import solve_formulation
from remat_opt.model.methods import Method, method_named, takes_storage
from remat_opt.model.ordering import in_list_order
from remat_opt.model.record import Progress
from remat_opt.model.settings import Settings
from remat_opt.model.sources import GraphSource, as_graph
from remat_opt.model.standalone import solve_by_baseline, solve_by_search
from remat_opt.model.workbench import Workbench
from remat_opt.problem import Problem, make_rules
from remat_opt.result import Result
from remat_opt.solvers import Solver
from remat_opt.storage import Storage
from remat_opt.units import Budget

_MODEL_SUFFIXES = (".lp", ".mps", ".nl")


class Model:
    """A formulation of one graph and budget. `build_model` makes it."""

    def __init__(self, problem: Problem, formulation: Formulation) -> None:
        _require_use_for_storage(problem, formulation)
        formulation.check(problem)
        self._bench = Workbench(problem, formulation)
        self._lock = threading.RLock()

    @property
    def graph(self) -> Graph:
        return self._bench.problem.graph

    @property
    def budget(self) -> int:
        """In bytes."""
        return self._bench.problem.budget

    @property
    def formulation(self) -> Formulation:
        return self._bench.formulation

    @property
    def pyomo(self) -> pyo.ConcreteModel:
        """The Pyomo model. A full one takes your constraints; an adaptive one is there to be read."""
        with self._lock:
            return self._bench.lend()

    def write(self, path: PathLike) -> None:
        """Export the model as .lp, .mps or .nl. Its objective is the cost over `pyomo.scale.cost`."""
        if Path(path).suffix not in _MODEL_SUFFIXES:
            raise OptionError(
                f"Cannot tell the format of {path}. End it in one of {', '.join(_MODEL_SUFFIXES)}."
            )
        labels = {} if Path(path).suffix == ".nl" else {"symbolic_solver_labels": True}
        with self._lock, replacing(path) as scratch:
            self._bench.block.write(str(scratch), io_options=labels)

    def solve(
        self,
        solver: object = "highs",
        *,
        time_limit: float | None = None,
        gap: float | None = None,
        threads: int | None = None,
        seed: int | None = None,
        work_limit: float | None = None,
        warm_start: Iterable[Sequence[Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> Result:
        """Find the cheapest schedule that fits. Ctrl-C returns the best one so far.

        solver: a name (`highs`, `scip`, `cbc`, `glpk`, `gurobi`, `cplex`, `xpress`, `auto`, or any that
            Pyomo knows), or a Pyomo solver object.
        time_limit: seconds for the whole call, building included; 60 by default, `math.inf` for none.
        gap: stop once the cost is proven within this fraction of the optimum; 1e-4 by default.
        work_limit: a repeatable limit in place of time, in units of very roughly a second.
        warm_start: a valid schedule to start from.
        options: the solver's own options, passed as they are.
        progress: called with a `Progress` whenever the cost or the bound improves, from any thread.
        """
        settings = Settings(
            time_limit=time_limit,
            gap=gap,
            threads=threads,
            seed=seed,
            work_limit=work_limit,
            warm_start=warm_start,
            options=options,
            progress=progress,
        )
        return self._solve(solver, settings, Clock(settings.seconds))

    def _solve(self, solver: object, settings: Settings, clock: Clock) -> Result:
        with self._lock:
            return solve_formulation(self._bench, solver, settings, clock)

    def __repr__(self) -> str:
        return f"<Model {self.formulation.name!r} of {self.graph!r} in {self.budget:,} B>"


def build_model(
    graph: GraphSource,
    budget: Budget,
    formulation: str | Formulation | None = None,
    *,
    reorder: bool = False,
    objective: str = "time",
    max_slowdown: float | None = None,
    storage: Storage | str | None = None,
    overlap: bool | None = None,
) -> Model:
    """Model the cheapest way to run `graph` within `budget`.

    graph: a `Graph`, a `networkx.DiGraph`, a path or `example:NAME`.
    budget: bytes (`8_000_000`, `"8GiB"`) including `fixed_ram`, or a share of the activation peak (`"70%"`).
    formulation: a name or a configured instance; `adaptive` by default, `adaptive-offload` with a `storage`.
    reorder: let first runs leave the given order.
    objective: `time` or `energy`.
    max_slowdown: the most time allowed, as a multiple of the base cost.
    storage: a `Storage` or a preset's name, to price paging in place of the graph's own attributes.
    overlap: whether transfers run beside compute and so take no time; by default only under `energy`.
    """
    problem = pose(graph, budget, reorder, objective, max_slowdown, storage, overlap)
    method = method_named(formulation, storage)
    if not isinstance(method, Formulation):
        raise OptionError(
            f"{method.name!r} is a heuristic, and has no model. Pass it to solve() as the method."
        )
    return Model(problem, method)


def solve(
    graph: GraphSource,
    budget: Budget,
    method: str | Method | None = None,
    *,
    solver: object = None,
    order: str = "given",
    reorder: bool = False,
    objective: str = "time",
    max_slowdown: float | None = None,
    storage: Storage | str | None = None,
    overlap: bool | None = None,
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
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        seed=seed,
        work_limit=work_limit,
        warm_start=warm_start,
        options=options,
        progress=progress,
    )
    clock = Clock(settings.seconds)
    problem = pose(graph, budget, reorder, objective, max_slowdown, storage, overlap)
    if order == "list":
        return in_list_order(problem, lambda moved: solve_problem(moved, method, solver, settings, clock))
    if order != "given":
        raise OptionError(unknown("order", order, ("given", "list")))
    return solve_problem(problem, method, solver, settings, clock)


def solve_problem(
    problem: Problem, choice: str | Method | None, solver: object, settings: Settings, clock: Clock
) -> Result:
    method = method_named(choice, problem.rules.storage)
    if isinstance(method, Formulation):
        return Model(problem, method)._solve("highs" if solver is None else solver, settings, clock)
    _require_use_for_storage(problem, method)
    if solver is not None:
        Solver(solver)  # a heuristic calls none, but a misspelt one is still a mistake
    if isinstance(method, Baseline):
        return solve_by_baseline(problem, method, settings, clock)
    return solve_by_search(problem, settings, clock)


def _require_use_for_storage(problem: Problem, method: Method) -> None:
    if problem.rules.storage is not None and not takes_storage(method):
        raise OptionError(
            f"{method.name!r} does not page, so it has no use for a storage. Use an offload form."
        )


def pose(graph: GraphSource, budget: Budget, *rules: Any) -> Problem:
    graph = as_graph(graph)
    problem = Problem(graph, graph.budget_bytes(budget), make_rules(*rules))
    _ = problem.prices  # missing cost data is refused here, not in the middle of a solve
    return problem
