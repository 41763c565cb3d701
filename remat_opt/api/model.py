"""`build_model`, and the `Model` that it gives."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyomo.core as pyo

from remat_opt._support.clock import Clock
from remat_opt._support.files import PathLike
from remat_opt._support.signals import POLL_SECONDS, interruptible, interruption
from remat_opt._support.units import Budget
from remat_opt.api.solve import pose
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import Graph
from remat_opt.core.problem import Problem, make_rules
from remat_opt.core.result import Result
from remat_opt.core.storage import Storage
from remat_opt.engine.progress import Progress, in_callback
from remat_opt.engine.session import Session, require_suitable
from remat_opt.engine.settings import Settings
from remat_opt.errors import OptionError
from remat_opt.formulations import Formulation
from remat_opt.io.sources import GraphSource
from remat_opt.methods.milp import Milp, check_formulation
from remat_opt.methods.outside import OutsideSolution, write_model
from remat_opt.methods.pyomo_model import PyomoModel
from remat_opt.methods.relaxation import Relaxation, relax
from remat_opt.methods.table import configured
from remat_opt.solvers import Solver


class Model:
    """A formulation of one graph and budget. `build_model` makes it."""

    def __init__(self, problem: Problem, formulation: Formulation) -> None:
        require_suitable(problem, Milp(formulation))
        check_formulation(formulation, problem)
        self._model = PyomoModel(problem, formulation)
        self._in_use: set[PyomoModel] = set()
        self._is_promised = False  # to the user, though it may not be built yet
        self._changed = threading.Condition()

    @property
    def graph(self) -> Graph:
        return self._model.problem.as_posed().graph

    @property
    def budget(self) -> int:
        """In bytes."""
        return self._model.problem.budget

    @property
    def formulation(self) -> Formulation:
        return self._model.formulation

    @property
    def pyomo(self) -> pyo.ConcreteModel:
        """The Pyomo model. A full one takes your constraints; an adaptive one is there to be read."""
        if self._model.is_lent:
            return self._model.block
        with self._using(to_lend=True) as model:
            return model.lend()

    def write(self, path: PathLike) -> None:
        """Export the model as .lp, .mps or .nl. Its objective is the cost over `pyomo.scale.cost`."""
        with self._using() as model:
            write_model(model, path)

    @interruptible
    def read_solution(self, path: PathLike) -> Result:
        """Judge the solution that an outside solver wrote for the exported model. It claims no bound."""
        with self._using() as model:
            model.start(0, clock := Clock())
            return Session(model.problem, OutsideSolution(model, path), Settings(), clock).run()

    @interruptible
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
        """Find the cheapest schedule that fits. After Ctrl-C, the best so far is the exception's `result`.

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
        clock = Clock(settings.seconds)
        with self._using() as model:
            return Session(model.problem, Milp(model.formulation, model), settings, clock).run()

    @interruptible
    def relax(
        self,
        solver: object = "highs",
        *,
        time_limit: float | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Relaxation:
        """Solve the model's LP relaxation, with your rows and constraints: its bound, duals and prices.

        An adaptive model is taken as it stands, with any points that a solve has added.
        """
        settings = Settings(time_limit=time_limit, options=options)
        clock, chosen = Clock(settings.seconds), Solver(solver)
        chosen.require(settings.explicit_controls, options or {})
        with self._using() as model:
            return relax(model, chosen, clock, options or {})

    @contextmanager
    def _using(self, *, to_lend: bool = False) -> Iterator[PyomoModel]:
        """The Pyomo model, for one caller at a time. Unless the user may have changed it, none need wait."""
        with self._changed:
            if self._model in self._in_use and not self._is_promised:
                self._model = PyomoModel(self._model.problem, self._model.formulation)
            self._is_promised |= to_lend
            if self._model in self._in_use and in_callback.get():
                raise OptionError(
                    "The Pyomo model is being solved, so a progress callback cannot solve or write it. "
                    "Build another model for that."
                )
            while not self._changed.wait_for(lambda: self._model not in self._in_use, POLL_SECONDS):
                interruption().raise_if_set()
            self._in_use.add(model := self._model)
        try:
            yield model
        finally:
            with self._changed:
                self._in_use.remove(model)
                self._changed.notify_all()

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
    channels: int | None = None,
    constraints: Iterable[Constraint] | None = None,
) -> Model:
    """Model the cheapest way to run `graph` within `budget`.

    graph: a `Graph`, a `networkx.DiGraph`, a path or `example:NAME`.
    budget: bytes (`8_000_000`, `"8GiB"`) including `fixed_ram`, or a share of the activation peak (`"70%"`).
    formulation: a name or a configured instance; `adaptive` by default, `adaptive-offload` for paging.
    reorder: let first runs leave the given order.
    objective: `time` or `energy`.
    max_slowdown: the most time allowed, as a multiple of the base cost.
    storage: a `Storage` or a preset's name, to price paging in place of the graph's own attributes.
    overlap: True idealises transfers as free of time and buffers, as POET does; False makes them block.
    channels: transfers run beside compute, in one shared queue (1) or in one each way (2). With neither
        option, they block under the objective `time`, and share one channel under `energy`.
    constraints: rules that the plan must keep, from `remat_opt.constraints` or your own.
    """
    rules = make_rules(reorder, objective, max_slowdown, storage, overlap, constraints, channels)
    method = configured(formulation, rules.offloads)
    if not isinstance(method, Formulation):
        raise OptionError(
            f"{method.name!r} is a heuristic, and has no model. Pass it to solve() as the method."
        )
    return Model(pose(graph, budget, rules, pages=method.pages), method)
