"""Solving graphs x budgets x methods x solvers, on one machine or on Ray."""

from remat_opt.studies.sweeps.run import sweep
from remat_opt.studies.sweeps.table import Row, Sweep, read_sweep

__all__ = ["Row", "Sweep", "read_sweep", "sweep"]
