"""Declarative models of the problem, and the parts to write another."""

from remat_opt.formulations.adaptive import Adaptive
from remat_opt.formulations.base import Formulation
from remat_opt.formulations.checkmate import Checkmate

__all__ = ["Adaptive", "Checkmate", "Formulation"]
