"""Plots. Each returns a matplotlib `Figure`, and writes it to `path` (.png, .svg or .pdf) if one is given."""

from remat_opt.plot.fronts import front
from remat_opt.plot.plans import lifetimes, matrices, ram
from remat_opt.plot.profiles import profile
from remat_opt.plot.structure import dot, graph
from remat_opt.plot.sweeps import tradeoff
from remat_opt.plot.transfers import lanes

__all__ = ["dot", "front", "graph", "lanes", "lifetimes", "matrices", "profile", "ram", "tradeoff"]
