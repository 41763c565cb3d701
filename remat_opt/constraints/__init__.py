"""Rules that a plan must keep beside its budget: `ro.solve(graph, "50%", constraints=[MaxReruns(20)])`."""

from remat_opt.constraints.built_in import Keep, Linear, MaxReruns, NeverPage, NeverRecompute, PhaseBudget
from remat_opt.constraints.records import read_constraints
from remat_opt.core.constraint import Constraint
from remat_opt.core.selection import Matching

__all__ = [
    "Constraint",
    "Keep",
    "Linear",
    "Matching",
    "MaxReruns",
    "NeverPage",
    "NeverRecompute",
    "PhaseBudget",
    "read_constraints",
]
