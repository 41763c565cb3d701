"""FICO Xpress."""

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.through_pyomo import ModernAdapter


class Xpress(ModernAdapter):
    name = "xpress"
    pyomo_name = "xpress_direct"
    module = "xpress"
    install = "pip install xpress"
    controls = controls(".time_limit", ".rel_gap", ".threads", "randomseed", "maxnode", ".warmstart")
