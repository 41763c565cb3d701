"""SCIP."""

from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.aside import Call
from remat_opt.solvers.through_pyomo import ModernAdapter, replacing_attribute


class Scip(ModernAdapter):
    name = "scip"
    pyomo_name = "scip_direct"
    module = "pyscipopt"
    install = "pip install pyscipopt"
    controls = controls(
        time_limit=".time_limit",
        gap=".rel_gap",
        threads=".threads",
        seed="randomization/randomseedshift",
        work_limit="limits/totalnodes",
        warm_start=".warmstart_discrete_vars",
    )
    # Its presolve can cut off a schedule that fits by less than its tolerance, which by default is wider
    # than the margin that the models leave.
    defaults = MappingProxyType({"numerics/feastol": 1e-8, "misc/catchctrlc": False})
    careful_options = MappingProxyType({"presolving/maxrounds": 0})
    most_threads = 64

    def stoppable(self, solver: Any, call: Call) -> AbstractContextManager[None]:
        create = solver._create_solver_model

        def create_unlocked(*arguments: Any) -> tuple[Any, ...]:
            model, *rest = create(*arguments)
            call.cancel = model.interruptSolve
            return _Unlocked(model), *rest

        return replacing_attribute(solver, "_create_solver_model", create_unlocked)


class _Unlocked:
    """A SCIP model that releases the GIL while it solves, so that the search and signals are served."""

    def __init__(self, model: Any) -> None:
        self._model, self.optimize = model, model.optimizeNogil

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
