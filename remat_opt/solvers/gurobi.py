"""Gurobi."""

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.through_pyomo import ModernAdapter


class Gurobi(ModernAdapter):
    name = "gurobi"
    pyomo_name = "gurobi_persistent"  # the direct interface needs SciPy
    module = "gurobipy"
    install = "pip install gurobipy"
    controls = controls(
        ".time_limit", ".rel_gap", ".threads", "Seed", "NodeLimit", ".warmstart_discrete_vars"
    )
