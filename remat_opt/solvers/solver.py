"""A solver as the user named it, and how far it is believed."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyomo.core as pyo

from remat_opt.errors import OptionError, SolverError
from remat_opt.solvers.adapter import Adapter
from remat_opt.solvers.request import (
    INFEASIBLE_OR_UNBOUNDED,
    NO_SOLUTION_EXISTS,
    LicenceError,
    Outcome,
    Request,
)
from remat_opt.solvers.table import SOLVERS
from remat_opt.solvers.values import has_bounded_objective, logical_parts

_COMPLETION_SHARE = 0.2  # of a call's time, to fill in a warm start
_PRUNED = "With these raw options the solver may discard the optimum, so it proves nothing."


class Solver:
    """From a name in the table, `auto`, any other Pyomo solver's name, or a Pyomo solver object."""

    def __init__(self, solver: object) -> None:
        self._automatic = isinstance(solver, str) and solver.lower() == "auto"
        if self._automatic:
            self._candidates = [adapter for adapter in SOLVERS.values() if adapter.installed]
        elif isinstance(solver, str) and solver.lower() in SOLVERS:
            self._candidates = [_installed(SOLVERS[solver.lower()])]
        elif isinstance(solver, Adapter):
            self._candidates = [solver]
        else:
            from remat_opt.solvers import others

            self._candidates = [
                others.adapter_for(others.create(solver) if isinstance(solver, str) else solver)
            ]

    @property
    def _adapter(self) -> Adapter:
        return self._candidates[0]

    @property
    def name(self) -> str:
        return self._adapter.name

    def honours(self, control: str) -> bool:
        return control in self._adapter.controls

    def require(self, controls: Iterable[str], options: Mapping[str, Any]) -> None:
        """Refuse what the user asked for and the solver cannot do, and warn of defaults it cannot keep."""
        for control in controls:
            if not self.honours(control):
                raise OptionError(
                    f"The solver {self.name!r} cannot honour {control}. Leave it out, pass the solver's own "
                    "option in options=, or use 'highs'."
                )
        if options and self._automatic:
            raise OptionError("Raw options belong to one solver. Name it in place of 'auto'.")
        self._adapter.check_options(options)
        if lost := [control for control in ("time_limit", "gap") if not self.honours(control)]:
            warnings.warn(
                f"The default {' and '.join(lost)} cannot be passed to the solver {self.name!r}, which keeps "
                "its own. Set them in options=.",
                stacklevel=6,
            )

    def solve(self, model: pyo.ConcreteModel, request: Request) -> Outcome:
        """An outcome whose bound can be relied on, whatever the raw options and the warm start."""
        if (parts := logical_parts(model)) and (self.name in SOLVERS or self._adapter.controls):
            raise SolverError(
                f"The model has a {parts[0]}, which {self.name!r} cannot read. Turn it into rows, with "
                "TransformationFactory('gdp.bigm') or 'core.logical_to_linear'."
            )
        starts_warm = request.warm_start and self.honours("warm_start") and self._complete(model, request)
        request = replace(request, warm_start=starts_warm)
        outcome = self._call(model, request)
        if self._adapter.prunes(request.options):
            return replace(outcome, bound=-math.inf, note=_PRUNED, verdict="")
        if outcome.bound < math.inf or not (request.options or self._adapter.careful_options):
            return outcome
        # A raw limit, or the solver's own numerics, may be why it found nothing.
        second = self._call(model, replace(request, options=self._adapter.careful_options))
        if request.options and second.has_solution:
            return replace(
                second, note="The solver found a solution only at a second try, without raw options."
            )
        return second

    def _call(self, model: pyo.ConcreteModel, request: Request) -> Outcome:
        while True:
            try:
                outcome = self._adapter.solve(model, request)
            except LicenceError:
                if len(self._candidates) == 1:
                    raise
                del self._candidates[0]
                continue
            if outcome is INFEASIBLE_OR_UNBOUNDED and has_bounded_objective(model):
                outcome = NO_SOLUTION_EXISTS
            return replace(
                outcome, verdict=outcome.verdict and f"The solver {self.name!r} {outcome.verdict}."
            )

    def _complete(self, model: pyo.ConcreteModel, request: Request) -> bool:
        """Find values for the variables that a warm start leaves out, such as the user's own.

        No solver is given a partial start: SCIP fails on one, and HiGHS reports the bound of its own
        search for the missing values as that of the model.
        """
        variables = list(model.component_data_objects(pyo.Var))
        missing = [x for x in variables if x.value is None]
        if not missing:
            return True
        given = [x for x in variables if not (x.value is None or x.fixed or x.is_continuous())]
        seconds = _COMPLETION_SHARE * min(request.seconds, request.clock.remaining)
        try:
            for x in given:
                x.fixed = True
            found = self._call(model, replace(request, warm_start=False, seconds=seconds)).has_solution
        finally:
            for x in given:
                x.fixed = False
        for x in missing if found else ():
            if x.value is None:  # it is in no row
                x.set_value(x.lb if x.has_lb() else x.ub if x.has_ub() else 0, skip_validation=True)
        return found


def _installed(adapter: Adapter) -> Adapter:
    if not adapter.installed:
        raise SolverError(
            f"The solver {adapter.name!r} is not installed. Run `{adapter.install}`, or use 'highs'."
        )
    return adapter
