"""The bases of adapters that reach their solver through Pyomo, whose interfaces have two generations."""

import logging
import math
import os
import re
import tempfile
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyomo.core as pyo
from pyomo import opt
from pyomo.common.collections import ComponentMap
from pyomo.common.tempfiles import TempfileManager

from remat_opt._support.clock import OutOfTime, enforcing
from remat_opt._support.signals import passing_sigterm_on
from remat_opt.errors import RematError, SolverError
from remat_opt.solvers.adapter import Adapter
from remat_opt.solvers.plugins import load_plugins
from remat_opt.solvers.request import NO_SOLUTION_EXISTS, LicenceError, Outcome, Request
from remat_opt.solvers.values import holds

# A solver's own limit starts after Pyomo has handed the model over.
_HANDOVER_SECONDS_PER_ROW = 8e-5
_LICENCE = re.compile(r"licen[cs]e|community edition|size limits|too many rows", re.IGNORECASE)
_LOGGERS = ("pyomo.opt", "pyomo.solvers", "pyomo.core")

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
def _own_temporary_folder() -> Iterator[None]:
    """Pyomo leaves its files behind when a solver is interrupted."""
    outer = TempfileManager.tempdir
    with tempfile.TemporaryDirectory(prefix="remat-opt-", dir=outer, ignore_cleanup_errors=True) as folder:
        TempfileManager.tempdir = folder
        try:
            yield
        finally:
            TempfileManager.tempdir = outer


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
        load_plugins()
        with alone_and_quiet():
            handover = _HANDOVER_SECONDS_PER_ROW * model.nconstraints()
            seconds = min(request.seconds, request.clock.remaining - handover)
            if seconds <= 0:
                raise OutOfTime
            try:
                return self.call(model, request, seconds)
            except (RematError, OutOfTime):
                raise
            except Exception as error:  # each solver has exception types of its own
                raise self._failure(model, request, " ".join(str(error).split())[:300]) from error

    @abstractmethod
    def call(self, model: pyo.ConcreteModel, request: Request, seconds: float) -> Outcome: ...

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

    def call(self, model: pyo.ConcreteModel, request: Request, seconds: float) -> Outcome:
        from pyomo.contrib.solver.common.results import TerminationCondition
        from pyomo.contrib.solver.common.util import NoDualsError, NoReducedCostsError

        options = self.options_for(request, seconds)
        if "warm_start" in self.controls:
            options[self.controls["warm_start"]] = request.warm_start
        settings = {name[1:]: options.pop(name) for name in list(options) if name.startswith(".")}
        with passing_sigterm_on(request.clock.interrupt):
            results = (self.instance or self.new_interface()).solve(
                model,
                load_solutions=False,
                raise_exception_on_nonoptimal_result=False,
                solver_options=options,
                **settings,
            )
        ending = results.termination_condition
        if ending in (TerminationCondition.provenInfeasible, TerminationCondition.infeasibleOrUnbounded):
            return NO_SOLUTION_EXISTS  # no cost is negative, so it is not unbounded
        if ending == TerminationCondition.licensingProblems:
            raise RuntimeError("licence refused")
        if ending == TerminationCondition.interrupted:  # the solver swallowed a Ctrl-C
            request.clock.interrupt()
        has_solution = results.incumbent_objective is not None
        if has_solution:
            results.solution_loader.load_vars()
        finished = ending == TerminationCondition.convergenceCriteriaSatisfied
        duals = None
        if request.duals and finished and has_solution:
            with suppress(NotImplementedError, NoDualsError, NoReducedCostsError):
                loader = results.solution_loader
                duals = ComponentMap([*loader.get_duals().items(), *loader.get_reduced_costs().items()])
        bound = _finite(results.objective_bound)
        return Outcome(finished=finished, has_solution=has_solution, bound=bound, duals=duals)


class LegacyAdapter(PyomoAdapter):
    """For `pyomo.opt`. These may report the incumbent as the bound, so a raw tolerance voids it."""

    pruning_options = re.compile(f"{Adapter.pruning_options.pattern}|gap|allow|ratio", re.IGNORECASE)

    def read_ending(self, ending: Any, log: str, timed_out: bool) -> Any:
        """The true termination condition, from the one that Pyomo gave and the solver's log."""
        return ending

    def call(self, model: pyo.ConcreteModel, request: Request, seconds: float) -> Outcome:
        if not request.duals:
            return self._call(model, request, seconds)
        # These interfaces hand duals to suffixes of these names, which the user may have added already.
        added = [name for name in ("dual", "rc") if model.component(name) is None]
        for name in added:
            model.add_component(name, pyo.Suffix(direction=pyo.Suffix.IMPORT))
        try:
            outcome = self._call(model, request, seconds)
            is_solved = outcome.finished and outcome.has_solution
            return replace(
                outcome,
                duals=ComponentMap([*model.dual.items(), *model.rc.items()]) if is_solved else None,
            )
        finally:
            for name in added:
                model.del_component(name)

    def _call(self, model: pyo.ConcreteModel, request: Request, seconds: float) -> Outcome:
        solver, options = (
            self.instance or opt.SolverFactory(self.pyomo_name),
            self.options_for(request, seconds),
        )
        warm_start = {self.controls["warm_start"]: True} if request.warm_start else {}
        start = time.monotonic()
        with _own_temporary_folder(), passing_sigterm_on(request.clock.interrupt):
            results = solver.solve(model, load_solutions=False, options=options, **warm_start)
        timed_out = time.monotonic() - start >= 0.9 * seconds
        ending = self.read_ending(
            results.solver.termination_condition, str(getattr(solver, "_log", "")), timed_out
        )
        if ending in (opt.TerminationCondition.infeasible, opt.TerminationCondition.infeasibleOrUnbounded):
            return NO_SOLUTION_EXISTS  # no cost is negative, so it is not unbounded
        if ending == opt.TerminationCondition.unknown:
            return Outcome()
        finished = ending == opt.TerminationCondition.optimal
        with enforcing(None):  # a solution found at the deadline is still wanted
            has_solution = _load(model, results) and (finished or holds(model))
        if finished and has_solution and "gap" in self.controls:
            objective = pyo.value(next(model.component_data_objects(pyo.Objective, active=True)))
            has_integers = any(not x.is_continuous() for x in model.component_data_objects(pyo.Var))
            gap = float(options[self.controls["gap"]]) if has_integers else 0
            return Outcome(finished=True, has_solution=True, bound=objective * (1 - gap))
        reported = _finite(results.problem.lower_bound)
        return Outcome(finished=finished, has_solution=has_solution, bound=reported - 1e-6 * abs(reported))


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
