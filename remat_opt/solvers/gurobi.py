"""Gurobi."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.aside import Call
from remat_opt.solvers.through_pyomo import ModernAdapter


class Gurobi(ModernAdapter):
    name = "gurobi"
    pyomo_name = "gurobi_persistent"  # the direct interface needs SciPy
    module = "gurobipy"
    install = "pip install gurobipy"
    controls = controls(
        ".time_limit", ".rel_gap", ".threads", "Seed", "NodeLimit", ".warmstart_discrete_vars"
    )

    def stoppable(self, solver: Any, call: Call) -> AbstractContextManager[None]:
        call.cancel = lambda: solver._solver_model.terminate()
        return nullcontext()
