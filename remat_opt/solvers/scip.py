"""SCIP."""

from types import MappingProxyType

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.through_pyomo import ModernAdapter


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
    defaults = MappingProxyType({"numerics/feastol": 1e-8})
    careful_options = MappingProxyType({"presolving/maxrounds": 0})
