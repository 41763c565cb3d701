"""Adapters for any other Pyomo solver, given by its name or as an object."""

import copy
import shutil
from typing import Any

import pyomo.environ as pyo
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.factory import SolverFactory

from remat_opt.errors import OptionError, SolverError, unknown
from remat_opt.solvers.highs import Highs
from remat_opt.solvers.table import SOLVERS
from remat_opt.solvers.through_pyomo import LegacyAdapter, ModernAdapter, PyomoAdapter, alone_and_quiet

_COMMON_SETTINGS = {"time_limit": "time_limit", "gap": "rel_gap", "threads": "threads"}


def create(name: str) -> Any:
    """Pyomo's solver of this name."""
    with alone_and_quiet():
        if name in SolverFactory:
            return SolverFactory(name)
        if name in pyo.SolverFactory or shutil.which(name):
            return pyo.SolverFactory(name)
    raise OptionError(unknown("solver", name, [*SOLVERS, "auto"]))


def adapter_for(instance: Any) -> PyomoAdapter:
    """It borrows what it can from the table's adapter for the same solver."""
    if not (hasattr(instance, "solve") and hasattr(instance, "available")):
        raise OptionError(f"{instance!r} is not a solver. Give a name such as 'highs', or a Pyomo solver.")
    name = _name_of(instance)
    is_modern = isinstance(instance, SolverBase) and not isinstance(instance, LegacySolverWrapper)
    with alone_and_quiet():
        if not (instance.available() if is_modern else instance.available(exception_flag=False)):
            raise SolverError(f"Pyomo cannot run the solver {name!r}. Install it, or use 'highs'.")
    known = SOLVERS.get(name.lower().removeprefix("appsi_").partition("_")[0])
    if isinstance(known, ModernAdapter if is_modern else LegacyAdapter) and known.pyomo_name == name:
        same = copy.copy(known)
        same.instance = instance
        return same

    adapter = ModernAdapter(instance) if is_modern else LegacyAdapter(instance)
    controls: dict[str, str] = {}
    if isinstance(known, Highs):
        controls = {control: key for control, key in known.controls.items() if control != "warm_start"}
    if is_modern:
        if isinstance(known, Highs):
            controls["warm_start"] = ".warmstart_discrete_vars"
        elif isinstance(known, ModernAdapter):
            controls = dict(known.controls)
            adapter.defaults, adapter.careful_options = known.defaults, known.careful_options
            adapter.most_threads = known.most_threads
        controls |= {
            control: f".{key}" for control, key in _COMMON_SETTINGS.items() if key in instance.config
        }
    adapter.name, adapter.controls = name, controls
    return adapter


def _name_of(instance: Any) -> str:
    if type(instance).__module__.startswith("pyomo.contrib.appsi") and not hasattr(instance, "name"):
        return f"appsi_{type(instance).__mro__[2].__name__.lower()}"  # its wrapper has no name of its own
    return str(getattr(instance, "name", type(instance).__name__))
