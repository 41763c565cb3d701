"""IBM CPLEX."""

from contextlib import AbstractContextManager
from typing import Any

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.aside import Call
from remat_opt.solvers.through_pyomo import LegacyAdapter, replacing_attribute


class Cplex(LegacyAdapter):
    name = "cplex"
    pyomo_name = "cplex_direct"
    module = "cplex"
    install = "pip install cplex"
    controls = controls(
        "timelimit", "mip_tolerances_mipgap", "threads", "randomseed", "mip_limits_nodes", "warmstart"
    )

    def stoppable(self, solver: Any, call: Call) -> AbstractContextManager[None]:
        apply = solver._apply_solver

        def apply_with_aborter() -> Any:
            call.cancel = solver._solver_model.use_aborter(solver._cplex.Aborter()).abort
            return apply()

        return replacing_attribute(solver, "_apply_solver", apply_with_aborter)

    def read_ending(self, ending: str, solver: Any, timed_out: bool) -> str:
        """Pyomo calls an interrupt and most limits errors."""
        solution = solver._solver_model.solution
        status = solution.status[solution.get_status()]
        if status in ("abort_user", "MIP_abort_feasible", "MIP_abort_infeasible"):
            return "userInterrupt"
        return ending if ending != "error" else "other" if "limit" in status else status
