"""The bases of adapters that reach their solver through Pyomo, whose interfaces have two generations."""

import logging
import math
import os
import re
import signal
import tempfile
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import pyomo.core as pyo
from pyomo import opt
from pyomo.common.collections import ComponentMap
from pyomo.common.tempfiles import TempfileManager

from remat_opt._support.clock import OutOfTime, enforcing
from remat_opt.errors import RematError, SolverError
from remat_opt.solvers.adapter import Adapter
from remat_opt.solvers.aside import Call
from remat_opt.solvers.plugins import load_plugins
from remat_opt.solvers.request import (
    INFEASIBLE_OR_UNBOUNDED,
    NO_SOLUTION_EXISTS,
    UNBOUNDED,
    LicenceError,
    Outcome,
    Request,
    failed,
)
from remat_opt.solvers.values import holds, require_numbers

# A solver's own limit starts after Pyomo has handed the model over.
_HANDOVER_SECONDS_PER_ROW = 8e-5
_LICENCE = re.compile(r"licen[cs]e|community edition|size limits|too many rows", re.IGNORECASE)
_PREFIX = "remat-opt-solver-"
_LOGGERS = ("pyomo.opt", "pyomo.solvers", "pyomo.core")
# Termination conditions, under their names in either generation. Any other is a failure.
_WITHOUT_AN_OPTIMUM = {
    "provenInfeasible": NO_SOLUTION_EXISTS,
    "infeasible": NO_SOLUTION_EXISTS,
    "unbounded": UNBOUNDED,
    "infeasibleOrUnbounded": INFEASIBLE_OR_UNBOUNDED,
}
_SOLVED = ("convergenceCriteriaSatisfied", "optimal")
_INTERRUPTED = ("interrupted", "userInterrupt")
_AT_A_LIMIT = (
    *("maxTimeLimit", "iterationLimit", "objectiveLimit", "maxIterations", "maxEvaluations"),
    *("feasible", "locallyOptimal", "intermediateNonInteger", "other", "unknown"),
)

_lock = threading.Lock()  # Pyomo's output capture and temporary files are shared by the process


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def alone_and_quiet() -> Iterator[None]:
    """One thread at a time. What Pyomo logs for this thread is left out, since our errors say it."""
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with _lock:
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(is_from_elsewhere)
        try:
            yield
        finally:
            for name in _LOGGERS:
                logging.getLogger(name).removeFilter(is_from_elsewhere)


@contextmanager
def replacing_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Pyomo has no public hook through which a solver could be stopped."""
    own = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own[name]) if name in own else delattr(owner, name)


@contextmanager
def _temporary_files_in(folder: str) -> Iterator[None]:
    """Pyomo keeps this setting for each thread, and hands it on to a later thread with the same id."""
    before, TempfileManager.tempdir = TempfileManager.tempdir, folder
    try:
        yield
    finally:
        TempfileManager.tempdir = before


class PyomoAdapter(Adapter):
    pyomo_name: str

    def __init__(self, instance: Any = None) -> None:
        self.instance = instance  # the user's own Pyomo solver object, if any

    def prunes(self, options: Mapping[str, Any]) -> bool:
        config = getattr(self.instance, "config", None)
        own = getattr(config, "solver_options", None) or getattr(self.instance, "options", None) or {}
        given = {**{name: own[name] for name in own}, **options}
        return super().prunes(
            {name: value for name, value in given.items() if name != self.controls.get("gap")}
        )

    def solve(self, model: pyo.ConcreteModel, request: Request) -> Outcome:
        require_numbers(model)
        load_plugins()
        call = Call(request.clock)
        # Pyomo leaves its files behind when a solver fails or is stopped.
        outer = TempfileManager.tempdir
        with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=outer, ignore_cleanup_errors=True) as folder:
            return call.run(lambda: self._solve(model, request, call, folder))

    def _solve(self, model: pyo.ConcreteModel, request: Request, call: Call, folder: str) -> Outcome:
        with alone_and_quiet(), _temporary_files_in(folder):
            handover = _HANDOVER_SECONDS_PER_ROW * model.nconstraints()
            seconds = min(request.seconds, request.clock.remaining - handover)
            if seconds <= 0:
                raise OutOfTime
            try:
                return self.call(model, request, seconds, call)
            except (RematError, OutOfTime):
                raise
            except Exception as error:  # each solver has exception types of its own
                raise self._failure(model, request, " ".join(str(error).split())[:300]) from error

    @abstractmethod
    def call(self, model: pyo.ConcreteModel, request: Request, seconds: float, call: Call) -> Outcome: ...

    def stoppable(self, solver: Any, call: Call) -> AbstractContextManager[None]:
        """Round Pyomo's `solve`: give the call its way to cancel."""
        is_program = hasattr(solver, "_execute_command")
        return replacing_attribute(solver, "_execute_command", call.execute) if is_program else nullcontext()

    def _verdict(self, ending: str, request: Request, call: Call) -> str:
        if not call.is_wanted:
            raise OutOfTime
        if ending == "licensingProblems":
            raise RuntimeError("licence refused")
        if ending in _INTERRUPTED and not request.clock.interrupted:
            signal.raise_signal(signal.SIGINT)  # the solver's own handler took a Ctrl-C from the program
        is_expected = ending in (*_SOLVED, *_INTERRUPTED, *_AT_A_LIMIT, *_WITHOUT_AN_OPTIMUM)
        return "" if is_expected else failed(ending)

    def _failure(self, model: pyo.ConcreteModel, request: Request, detail: str) -> SolverError:
        if _LICENCE.search(detail):
            return LicenceError(
                f"The licence of {self.name!r} does not cover this model of {model.nvariables():,} "
                f"variables and {model.nconstraints():,} constraints. Use 'highs', or a full licence."
            )
        remedy = "Check the raw options" if request.options else "Try 'highs'"
        return SolverError(f"The solver {self.name!r} failed ({detail}). {remedy}.")


class ModernAdapter(PyomoAdapter):
    """For `pyomo.contrib.solver`. In `controls`, a name that starts with a dot is a setting of Pyomo's."""

    def new_interface(self) -> Any:
        from pyomo.contrib.solver.common.factory import SolverFactory

        return SolverFactory(self.pyomo_name)

    def call(self, model: pyo.ConcreteModel, request: Request, seconds: float, call: Call) -> Outcome:
        from pyomo.contrib.solver.common.util import NoDualsError, NoReducedCostsError

        options = self.options_for(request, seconds)
        if "warm_start" in self.controls:
            options[self.controls["warm_start"]] = request.warm_start
        settings = {name[1:]: options.pop(name) for name in list(options) if name.startswith(".")}
        solver = self.instance or self.new_interface()
        with self.stoppable(solver, call):
            results = solver.solve(
                model,
                load_solutions=False,
                raise_exception_on_nonoptimal_result=False,
                solver_options=options,
                **settings,
            )
        ending = results.termination_condition.name
        verdict = self._verdict(ending, request, call)
        if ending in _WITHOUT_AN_OPTIMUM:
            return _WITHOUT_AN_OPTIMUM[ending]
        has_solution = results.incumbent_objective is not None
        if has_solution:
            results.solution_loader.load_vars()
        finished = ending in _SOLVED
        duals = None
        if request.duals and finished and has_solution:
            with suppress(NotImplementedError, NoDualsError, NoReducedCostsError):
                loader = results.solution_loader
                duals = ComponentMap([*loader.get_duals().items(), *loader.get_reduced_costs().items()])
        bound = -math.inf if verdict else _finite(results.objective_bound)
        return Outcome(
            finished=finished, has_solution=has_solution, bound=bound, duals=duals, verdict=verdict
        )


class LegacyAdapter(PyomoAdapter):
    """For `pyomo.opt`. These may report the incumbent as the bound, so a raw tolerance voids it."""

    pruning_options = re.compile(f"{Adapter.pruning_options.pattern}|gap|allow|ratio", re.IGNORECASE)

    def read_ending(self, ending: str, solver: Any, timed_out: bool) -> str:
        """The true termination condition, from the one that Pyomo gave."""
        return ending

    def keywords_for(self, model: pyo.ConcreteModel, request: Request) -> dict[str, Any]:
        """For Pyomo's `solve`."""
        return {self.controls["warm_start"]: True} if request.warm_start else {}

    def call(self, model: pyo.ConcreteModel, request: Request, seconds: float, call: Call) -> Outcome:
        if not request.duals:
            return self._call(model, request, seconds, call)
        # These interfaces hand duals to suffixes of these names, which the user may have added already.
        added = [name for name in ("dual", "rc") if model.component(name) is None]
        for name in added:
            model.add_component(name, pyo.Suffix(direction=pyo.Suffix.IMPORT))
        try:
            outcome = self._call(model, request, seconds, call)
            is_solved = outcome.finished and outcome.has_solution
            return replace(
                outcome,
                duals=ComponentMap([*model.dual.items(), *model.rc.items()]) if is_solved else None,
            )
        finally:
            for name in added:
                model.del_component(name)

    def _call(self, model: pyo.ConcreteModel, request: Request, seconds: float, call: Call) -> Outcome:
        solver = self.instance or opt.SolverFactory(self.pyomo_name)
        options, keywords = self.options_for(request, seconds), self.keywords_for(model, request)
        start = time.monotonic()
        with self.stoppable(solver, call):
            results = solver.solve(model, load_solutions=False, options=options, **keywords)
        timed_out = time.monotonic() - start >= 0.9 * seconds
        ending = self.read_ending(results.solver.termination_condition.name, solver, timed_out)
        verdict = self._verdict(ending, request, call)
        if ending in _WITHOUT_AN_OPTIMUM:
            return _WITHOUT_AN_OPTIMUM[ending]
        if ending == "unknown":
            return Outcome()
        finished = ending in _SOLVED
        with enforcing(None):  # a solution found at the deadline is still wanted
            has_solution = _load(model, results) and (finished or holds(model))
        if finished and has_solution and "gap" in self.controls:
            objective = pyo.value(next(model.component_data_objects(pyo.Objective, active=True)))
            has_integers = any(not x.is_continuous() for x in model.component_data_objects(pyo.Var))
            gap = float(options[self.controls["gap"]]) if has_integers else 0
            return Outcome(finished=True, has_solution=True, bound=objective * (1 - gap))
        reported = -math.inf if verdict else _finite(results.problem.lower_bound)
        bound = reported - 1e-6 * abs(reported)
        return Outcome(finished=finished, has_solution=has_solution, bound=bound, verdict=verdict)


def _load(model: pyo.ConcreteModel, results: Any) -> bool:
    if len(results.solution) == 0 or len(results.solution(0).variable) == 0:
        return False
    results.solver.status = opt.SolverStatus.ok
    for variable in model.component_data_objects(pyo.Var):
        if not variable.fixed:
            variable.set_value(0, skip_validation=True)  # solution files leave out zeros
    model.solutions.load_from(results)
    return True


def _finite(bound: float | None) -> float:
    return bound if bound is not None and abs(bound) < 1e19 else -math.inf
