"""The least cost at every budget of a range."""

from remat_opt.studies.fronts.reading import read_front
from remat_opt.studies.fronts.staircases import Front
from remat_opt.studies.fronts.tracing import front

__all__ = ["Front", "front", "read_front"]
