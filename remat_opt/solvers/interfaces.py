"""Every solver but HiGHS, through Pyomo's two generations of interface."""

import io
import math
import os
import re
import shutil
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from typing import Any

import pyomo.environ as pyo
from pyomo.common.log import LoggingIntercept
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.contrib.solver.common.results import TerminationCondition

from remat_opt.clock import OutOfTime
from remat_opt.errors import OptionError, RematError, SolverError
from remat_opt.solvers.request import LicenceError, Outcome, Request
from remat_opt.solvers.table import SOLVERS, SolverSpec

# A solver's own limit starts after Pyomo has handed the model over.
_HANDOVER_SECONDS_PER_ROW = 8e-5
_LICENCE = re.compile(r"licen[cs]e|community edition|size limits|too many rows", re.IGNORECASE)
_TOLERANCE = re.compile("gap|allow|ratio|cutoff|increment|objdiff", re.IGNORECASE)
_V2_SETTINGS = {"time_limit": "time_limit", "gap": "rel_gap", "threads": "threads"}

_lock = threading.Lock()  # Pyomo's output capture and temporary files are shared by the process


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def _alone_and_quiet() -> Iterator[None]:
    sink = io.StringIO()
    with _lock, LoggingIntercept(sink, "pyomo"), redirect_stderr(sink), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def create(name: str) -> Any:
    """Pyomo's solver of this name, or None."""
    with _alone_and_quiet():
        if name in SolverFactory:
            return SolverFactory(name)
        return pyo.SolverFactory(name) if name in pyo.SolverFactory or shutil.which(name) else None


def describe(instance: Any) -> SolverSpec:
    """A row like the table's for any Pyomo solver object."""
    if not (hasattr(instance, "solve") and hasattr(instance, "available")):
        raise OptionError(f"{instance!r} is not a solver. Give a name such as 'highs', or a Pyomo solver.")
    name = str(getattr(instance, "name", type(instance).__name__))
    if type(instance).__module__.startswith("pyomo.contrib.appsi") and not hasattr(instance, "name"):
        name = f"appsi_{type(instance).__mro__[2].__name__.lower()}"  # its wrapper has no name of its own
    is_v2 = isinstance(instance, SolverBase) and not isinstance(instance, LegacySolverWrapper)
    with _alone_and_quiet():
        if not (instance.available() if is_v2 else instance.available(exception_flag=False)):
            raise SolverError(f"Pyomo cannot run the solver {name!r}. Install it, or use 'highs'.")
    family = SOLVERS.get(name.lower().removeprefix("appsi_").partition("_")[0])
    if is_v2:
        controls = {control: f".{key}" for control, key in _V2_SETTINGS.items() if key in instance.config}
        if family is not None and family.interface != "legacy":
            controls = {**family.controls, **controls}
            if family.interface == "matrix":
                controls["warm_start"] = ".warmstart_discrete_vars"
        return SolverSpec(name, "v2", name, controls)
    if family is not None and family.interface == "legacy" and family.pyomo_name == name:
        return family
    if family is not None and family.interface == "matrix":
        controls = {control: key for control, key in family.controls.items() if control != "warm_start"}
        return replace(family, name=name, interface="legacy", controls=controls)
    return SolverSpec(name, "legacy", name, {})


def solve(model: pyo.ConcreteModel, spec: SolverSpec, instance: Any, request: Request) -> Outcome:
    with _alone_and_quiet():
        seconds = min(
            request.seconds, request.clock.remaining - _HANDOVER_SECONDS_PER_ROW * model.nconstraints()
        )
        if seconds <= 0:
            raise OutOfTime
        try:
            if spec.interface == "v2":
                return _solve_v2(model, spec, instance or SolverFactory(spec.pyomo_name), request, seconds)
            return _solve_legacy(
                model, spec, instance or pyo.SolverFactory(spec.pyomo_name), request, seconds
            )
        except RematError:
            raise
        except Exception as error:  # each solver has exception types of its own
            detail = " ".join(str(error).split())[:300]
            if _LICENCE.search(detail):
                raise LicenceError(
                    f"The licence of {spec.name!r} does not cover this model of {model.nvariables():,} "
                    f"variables and {model.nconstraints():,} constraints. Use 'highs', or a full licence."
                ) from error
            remedy = "Check the raw options" if request.options else "Try 'highs'"
            raise SolverError(f"The solver {spec.name!r} failed ({detail}). {remedy}.") from error


def _options(spec: SolverSpec, request: Request, seconds: float) -> dict[str, Any]:
    values = {
        "time_limit": None if seconds == math.inf else seconds,
        "gap": request.gap,
        "threads": request.threads,
        "seed": request.seed,
        "work_limit": request.nodes,
    }
    return {
        spec.controls[control]: value
        for control, value in values.items()
        if value is not None and control in spec.controls
    } | dict(request.options)


def _solve_v2(
    model: pyo.ConcreteModel, spec: SolverSpec, solver: Any, request: Request, seconds: float
) -> Outcome:
    options = _options(spec, request, seconds)
    if "warm_start" in spec.controls:
        options[spec.controls["warm_start"]] = request.warm_start
    settings = {name[1:]: options.pop(name) for name in list(options) if name.startswith(".")}
    results = solver.solve(
        model,
        load_solutions=False,
        raise_exception_on_nonoptimal_result=False,
        solver_options=options,
        **settings,
    )
    ending = results.termination_condition
    if ending in (TerminationCondition.provenInfeasible, TerminationCondition.infeasibleOrUnbounded):
        return Outcome(finished=True, bound=math.inf)  # no cost is negative, so it is not unbounded
    if ending == TerminationCondition.licensingProblems:
        raise RuntimeError("licence refused")
    if ending == TerminationCondition.interrupted:  # the solver swallowed a Ctrl-C
        request.clock.interrupt()
    has_solution = results.incumbent_objective is not None
    if has_solution:
        results.solution_loader.load_vars()
    finished = ending == TerminationCondition.convergenceCriteriaSatisfied
    return Outcome(finished=finished, has_solution=has_solution, bound=_finite(results.objective_bound))


def _solve_legacy(
    model: pyo.ConcreteModel, spec: SolverSpec, solver: Any, request: Request, seconds: float
) -> Outcome:
    if spec.name == "glpk" and seconds < math.inf:
        seconds = max(1, int(seconds))  # it takes whole seconds
    options = _options(spec, request, seconds)
    if spec.name == "cbc":
        options = {"timeMode": "elapsed", **options}
    warm_start = {spec.controls["warm_start"]: True} if request.warm_start else {}
    start = time.monotonic()
    results = solver.solve(model, load_solutions=False, options=options, **warm_start)
    timed_out = time.monotonic() - start >= 0.9 * seconds
    log, ending = str(getattr(solver, "_log", "")), results.solver.termination_condition
    if refused := re.search(r"No match for (\S+)", log):  # CBC carries on without it
        raise OptionError(f"The solver {spec.name!r} has no option {refused[1]!r}. Check its name.")
    if (
        ending == pyo.TerminationCondition.infeasible
        or "HAS NO PRIMAL FEASIBLE" in log
        or "HAS NO INTEGER" in log
    ):
        # At its time limit CBC can call a feasible model infeasible.
        return Outcome() if timed_out else Outcome(finished=True, bound=math.inf)

    finished = ending == pyo.TerminationCondition.optimal or (spec.gap_message or "\0") in log
    has_solution = len(results.solution) > 0 and len(results.solution(0).variable) > 0
    if has_solution:
        results.solver.status = pyo.SolverStatus.ok
        for variable in model.component_data_objects(pyo.Var):
            if not variable.fixed:
                variable.set_value(0, skip_validation=True)  # solution files leave out zeros
        model.solutions.load_from(results)
        has_solution = finished or _is_feasible(model)
    reported = _finite(results.problem.lower_bound)
    if any(
        _TOLERANCE.search(name)
        for name in {*options, *getattr(solver, "options", ())} - {spec.controls.get("gap")}
    ):
        return Outcome(finished=finished, has_solution=has_solution)  # it may have stopped at any gap
    if finished and has_solution and "gap" in spec.controls:
        # These interfaces report the incumbent as the bound, however wide the gap they were given.
        objective = pyo.value(next(model.component_data_objects(pyo.Objective, active=True)))
        gap = float(options[spec.controls["gap"]]) if _has_integers(model) else 0
        return Outcome(finished=True, has_solution=True, bound=objective * (1 - gap))
    return Outcome(finished=finished, has_solution=has_solution, bound=reported - 1e-6 * abs(reported))


def _finite(bound: float | None) -> float:
    return bound if bound is not None and abs(bound) < 1e19 else -math.inf


def _has_integers(model: pyo.ConcreteModel) -> bool:
    return any(not variable.is_continuous() for variable in model.component_data_objects(pyo.Var))


def _is_feasible(model: pyo.ConcreteModel) -> bool:
    """A solver that was stopped may hand back a fractional or unfinished solution."""
    return all(
        variable.is_continuous() or abs(variable.value - round(variable.value)) < 1e-4
        for variable in model.component_data_objects(pyo.Var)
    ) and all(row.slack() > -1e-4 for row in model.component_data_objects(pyo.Constraint, active=True))
