"""Declarative models of the problem, and the parts to write another."""

from remat_opt.formulations import staged
from remat_opt.formulations.adaptive import Adaptive
from remat_opt.formulations.adaptive_rounding import AdaptiveRounding
from remat_opt.formulations.base import Formulation
from remat_opt.formulations.checkmate import Checkmate
from remat_opt.formulations.context import Context
from remat_opt.formulations.offload import AdaptiveOffload, Offload
from remat_opt.formulations.rounding import Rounding
from remat_opt.formulations.side_constraints import Counts

__all__ = [
    "Adaptive",
    "AdaptiveOffload",
    "AdaptiveRounding",
    "Checkmate",
    "Context",
    "Counts",
    "Formulation",
    "Offload",
    "Rounding",
    "staged",
]
