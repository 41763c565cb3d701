"""One way to call any solver on a Pyomo model."""

from remat_opt.solvers.plugins import load_plugins
from remat_opt.solvers.request import Outcome, Request
from remat_opt.solvers.solver import Solver
from remat_opt.solvers.table import SOLVERS
from remat_opt.solvers.values import holds

__all__ = ["SOLVERS", "Outcome", "Request", "Solver", "holds", "load_plugins"]
