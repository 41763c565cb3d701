"""The solvers known by name."""

from remat_opt.solvers.adapter import Adapter
from remat_opt.solvers.cbc import Cbc
from remat_opt.solvers.cplex import Cplex
from remat_opt.solvers.glpk import Glpk
from remat_opt.solvers.gurobi import Gurobi
from remat_opt.solvers.highs import Highs
from remat_opt.solvers.scip import Scip
from remat_opt.solvers.xpress import Xpress

# Best first, which is the order that `auto` tries.
_ALL: tuple[Adapter, ...] = (Gurobi(), Cplex(), Xpress(), Highs(), Scip(), Cbc(), Glpk())
SOLVERS = {adapter.name: adapter for adapter in _ALL}
