"""A solver as the user named it, checked against the options they asked for."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyomo.environ as pyo

from remat_opt.errors import OptionError, SolverError, unknown
from remat_opt.solvers import highs, interfaces
from remat_opt.solvers.request import LicenceError, Outcome, Request
from remat_opt.solvers.table import SOLVERS, SolverSpec


class Solver:
    """From a name in the table, `auto`, any other Pyomo solver's name, or a Pyomo solver object."""

    def __init__(self, solver: object) -> None:
        self._instance = None if isinstance(solver, str) else solver
        self._automatic = isinstance(solver, str) and solver.lower() == "auto"
        if self._automatic:
            self._candidates = [spec for spec in SOLVERS.values() if spec.installed]
        elif isinstance(solver, str) and solver.lower() in SOLVERS:
            self._candidates = [_installed(SOLVERS[solver.lower()])]
        else:
            if isinstance(solver, str):
                self._instance = interfaces.create(solver)
                if self._instance is None:
                    raise OptionError(unknown("solver", solver, [*SOLVERS, "auto"]))
            self._candidates = [interfaces.describe(self._instance)]

    @property
    def name(self) -> str:
        return self._candidates[0].name

    def honours(self, control: str) -> bool:
        return control in self._candidates[0].controls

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
        if self._candidates[0].interface == "matrix":
            highs.configured(options)
        if lost := [control for control in ("time_limit", "gap") if not self.honours(control)]:
            warnings.warn(
                f"The default {' and '.join(lost)} cannot be passed to the solver {self.name!r}, which keeps "
                "its own. Set them in options=.",
                stacklevel=4,
            )

    def solve(self, model: pyo.ConcreteModel, request: Request) -> Outcome:
        request = replace(request, warm_start=request.warm_start and self.honours("warm_start"))
        while True:
            spec = self._candidates[0]
            try:
                if spec.interface == "matrix":
                    return highs.solve(model, spec, request)
                return interfaces.solve(model, spec, self._instance, request)
            except LicenceError:
                if len(self._candidates) == 1:
                    raise
                del self._candidates[0]


def _installed(spec: SolverSpec) -> SolverSpec:
    if not spec.installed:
        raise SolverError(f"The solver {spec.name!r} is not installed. Run `{spec.install}`, or use 'highs'.")
    return spec
