"""HiGHS, handed the Pyomo model as one matrix.

This is several times faster than Pyomo's interface, captures no output, and keeps the incumbent
when a solve is cancelled. Each solve gets a new thread, and with it a new HiGHS scheduler: reusing
one fails when `threads` changes, and hangs after a fork.
"""

import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import highspy
import numpy as np
import pyomo.core as pyo
from pyomo.common.collections import ComponentMap

from remat_opt._support.signals import POLL_SECONDS
from remat_opt.errors import OptionError, SolverError
from remat_opt.solvers.adapter import Adapter, controls
from remat_opt.solvers.matrix import Matrix
from remat_opt.solvers.request import (
    INFEASIBLE_OR_UNBOUNDED,
    NO_SOLUTION_EXISTS,
    UNBOUNDED,
    Outcome,
    Request,
    failed,
)

_GRACE_SECONDS = 0.3
_Status, _ERROR = highspy.HighsModelStatus, highspy.HighsStatus.kError
_ROUGHLY = {"solver": "pdlp", "kkt_tolerance": 1e-4, "presolve": "off"}
_ROUGH_ROWS = 5000  # below which the simplex method is as fast
_ROUGH_WORK = 600_000_000  # iterations times coefficients; a few seconds
_ROUGH_ENDINGS = (_Status.kOptimal, _Status.kIterationLimit, _Status.kTimeLimit, _Status.kUnknown)
_WITHOUT_AN_OPTIMUM = {
    _Status.kInfeasible: NO_SOLUTION_EXISTS,
    _Status.kUnbounded: UNBOUNDED,
    _Status.kUnboundedOrInfeasible: INFEASIBLE_OR_UNBOUNDED,
}
_LIMITS = (_Status.kTimeLimit, _Status.kInterrupt, _Status.kSolutionLimit)  # its bound still holds
_RAW_LIMITS = (_Status.kIterationLimit, _Status.kObjectiveBound, _Status.kObjectiveTarget)


class Highs(Adapter):
    name = "highs"
    module = "highspy"
    install = "pip install highspy"
    controls = controls("time_limit", "mip_rel_gap", "threads", "random_seed", "mip_max_nodes", "setSolution")
    defaults = MappingProxyType({"output_flag": False, "threads": 1})
    most_threads = 128  # it starts them all

    def check_options(self, options: Mapping[str, Any]) -> None:
        _configured({**self.defaults, **options})

    def solve(self, model: pyo.ConcreteModel, request: Request) -> Outcome:
        matrix = Matrix(model)
        if not matrix.variables:  # HiGHS judges no row of an empty model
            holds = max(matrix.row_lower, default=0) <= 1e-9 and min(matrix.row_upper, default=0) >= -1e-9
            solved = Outcome(finished=True, has_solution=True, bound=matrix.offset, duals=ComponentMap())
            return solved if holds else NO_SOLUTION_EXISTS
        highs = _configured(self.options_for(request, float(min(request.seconds, request.clock.remaining))))
        is_mip = _pass_model(highs, matrix)
        if (
            request.roughly
            and not (is_mip or request.options)
            and len(matrix.rows) > _ROUGH_ROWS
            and np.isfinite(matrix.bounds).all()
        ):
            outcome = _solve_roughly(highs, matrix, request)
            return outcome or self.solve(model, replace(request, roughly=False))
        if request.warm_start and is_mip:
            # A fraction where an integer belongs would make it a partial start.
            values = [x.value if x.is_continuous() else round(x.value) for x in matrix.variables]
            columns = np.arange(len(values), dtype=np.int32)
            if highs.setSolution(len(values), columns, np.array(values, np.float64)) == _ERROR:
                return self.solve(model, replace(request, warm_start=False))  # it is out of bounds

        run = _Run(highs, request)
        if run.wait():
            return _outcome(highs, matrix, is_mip=is_mip, with_duals=request.duals)
        if (solution := run.solution) is not None:
            matrix.load(solution)
        return Outcome(has_solution=solution is not None, bound=run.bound)


def _outcome(highs: highspy.Highs, matrix: Matrix, *, is_mip: bool, with_duals: bool) -> Outcome:
    status, info = highs.getModelStatus(), highs.getInfo()
    if status in _WITHOUT_AN_OPTIMUM:
        return _WITHOUT_AN_OPTIMUM[status]
    finished = status == _Status.kOptimal
    has_solution = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    if has_solution:
        matrix.load(highs.getSolution().col_value)
    bound = info.mip_dual_bound if is_mip else info.objective_function_value
    is_bound = (finished or (is_mip and status in _LIMITS)) and math.isfinite(bound)
    is_expected = finished or status in (*_LIMITS, *_RAW_LIMITS)
    return Outcome(
        finished=finished,
        has_solution=has_solution,
        bound=bound if is_bound else -math.inf,
        duals=_duals(highs, matrix) if with_duals and finished and has_solution else None,
        verdict="" if is_expected else failed(highs.modelStatusToString(status)),
    )


def _solve_roughly(highs: highspy.Highs, matrix: Matrix, request: Request) -> Outcome | None:
    """By PDLP, which is many times faster on a large LP. None if it has no answer, as when there is none."""
    # It cannot be cancelled, so it is kept short.
    _configure(highs, {**_ROUGHLY, "pdlp_iteration_limit": max(1000, _ROUGH_WORK // len(matrix.values))})
    if not _Run(highs, request).wait():
        return Outcome()
    solution = highs.getSolution()
    if highs.getModelStatus() not in _ROUGH_ENDINGS or not (solution.value_valid and solution.dual_valid):
        return Outcome() if request.clock.expired else None
    matrix.load(np.clip(solution.col_value, *matrix.bounds).tolist())
    bound = matrix.bound_from(np.array(solution.row_dual))
    return Outcome(finished=True, has_solution=True, bound=bound, duals=_duals(highs, matrix))


def _duals(highs: highspy.Highs, matrix: Matrix) -> Mapping[Any, float]:
    solution = highs.getSolution()
    duals = [*(matrix.row_scales * solution.row_dual).tolist(), *solution.col_dual]
    pairs = zip([*matrix.rows, *matrix.variables], duals, strict=True)
    return ComponentMap((limit, matrix.sign * dual) for limit, dual in pairs if dual)


def _configured(options: Mapping[str, Any]) -> highspy.Highs:
    return _configure(highspy.Highs(), options)


def _configure(highs: highspy.Highs, options: Mapping[str, Any]) -> highspy.Highs:
    for name, value in options.items():
        if highs.setOptionValue(name, value) != highspy.HighsStatus.kOk:
            raise OptionError(f"HiGHS refuses the option {name}={value!r}. Check its name and its type.")
    return highs


def _pass_model(highs: highspy.Highs, matrix: Matrix) -> bool:
    """Returns whether any variable is an integer."""
    integers = np.array([not variable.is_continuous() for variable in matrix.variables], np.int32)
    status = highs.passModel(
        len(matrix.variables),
        len(matrix.row_lower),
        len(matrix.values),
        int(highspy.MatrixFormat.kRowwise),
        int(highspy.ObjSense.kMinimize),
        float(matrix.offset),
        np.array(matrix.costs, np.float64),
        *matrix.bounds,
        matrix.row_lower,
        matrix.row_upper,
        np.array(matrix.starts[:-1], np.int32),
        np.array(matrix.indices, np.int32),
        matrix.values,
        integers,
    )
    if status == _ERROR:
        raise SolverError("HiGHS refuses the model. Check its bounds and constants for any of 1e20 or more.")
    return bool(integers.any())


class _Run:
    """HiGHS looks at its limits rarely in some phases, so the caller can leave with what it has seen."""

    def __init__(self, highs: highspy.Highs, request: Request) -> None:
        self.highs, self.clock = highs, request.clock
        self.solution: list[float] | None = None
        self.bound = -math.inf
        self._cancelled = False
        self._polls, self._most_polls = 0, request.nodes or math.inf
        self._done = threading.Event()
        highs.cbMipImprovingSolution.subscribe(self._on_solution)
        highs.cbMipInterrupt.subscribe(self._on_poll)
        highs.cbSimplexInterrupt.subscribe(self._on_iteration)
        highs.cbIpmInterrupt.subscribe(self._on_iteration)
        threading.Thread(target=self._work, name="remat-opt-highs").start()

    def _work(self) -> None:
        try:
            self.highs.run()
        finally:
            self._done.set()

    def _on_solution(self, event: Any) -> None:
        self.solution = np.asarray(event.data_out.mip_solution).tolist()

    def _on_iteration(self, event: Any) -> None:
        if self._cancelled:
            event.interrupt()

    def _on_poll(self, event: Any) -> None:
        self.bound = event.data_out.mip_dual_bound
        # The root can take most of the time, so polls count as nodes too. They come repeatably.
        self._polls += 1
        if self._cancelled or self._polls > self._most_polls:
            event.interrupt()

    def wait(self) -> bool:
        """Whether HiGHS has returned."""
        try:
            while not self.clock.expired:
                if self._done.wait(POLL_SECONDS):
                    return True
        finally:
            self._cancelled = True
        return self._done.wait(0 if self.clock.settled else _GRACE_SECONDS)
