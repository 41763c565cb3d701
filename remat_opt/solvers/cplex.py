"""IBM CPLEX."""

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.through_pyomo import LegacyAdapter


class Cplex(LegacyAdapter):
    name = "cplex"
    pyomo_name = "cplex_direct"
    module = "cplex"
    install = "pip install cplex"
    controls = controls(
        "timelimit", "mip_tolerances_mipgap", "threads", "randomseed", "mip_limits_nodes", "warmstart"
    )
