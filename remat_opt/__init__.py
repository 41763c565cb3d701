"""Fit a computation in a RAM budget at the least cost, and prove how good the plan is.

>>> import remat_opt as ro
>>> ro.build_model(ro.examples.chain(4), 4).solve("highs").cost
11
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from remat_opt import baselines, examples, formulations, plot
    from remat_opt.errors import (
        BudgetError,
        BudgetWarning,
        FileError,
        GraphError,
        MissingExtraError,
        NoPlanError,
        OptionError,
        PlanError,
        RematError,
        SolverError,
        TraceError,
    )
    from remat_opt.graph import Graph, Node
    from remat_opt.io import read_graph, write_graph
    from remat_opt.model.api import Model, build_model, solve
    from remat_opt.model.explain import Explanation, explain
    from remat_opt.model.judge import simulate
    from remat_opt.model.largest_batch import LargestBatch, max_batch
    from remat_opt.model.least_memory import LeastMemory, min_memory
    from remat_opt.model.record import Progress
    from remat_opt.result import Result, read_plan
    from remat_opt.schedule import Schedule, Step
    from remat_opt.simulator import Replay
    from remat_opt.storage import Storage
    from remat_opt.sweeping import Sweep, read_sweep, sweep

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "BudgetWarning",
    "Explanation",
    "FileError",
    "Graph",
    "GraphError",
    "LargestBatch",
    "LeastMemory",
    "MissingExtraError",
    "Model",
    "NoPlanError",
    "Node",
    "OptionError",
    "PlanError",
    "Progress",
    "RematError",
    "Replay",
    "Result",
    "Schedule",
    "SolverError",
    "Step",
    "Storage",
    "Sweep",
    "TraceError",
    "baselines",
    "build_model",
    "examples",
    "explain",
    "formulations",
    "max_batch",
    "min_memory",
    "plot",
    "read_graph",
    "read_plan",
    "read_sweep",
    "simulate",
    "solve",
    "sweep",
    "write_graph",
]

# Names are imported on first use: Pyomo and Numba take a second to load, which `--help` must not pay.
_HOMES = {
    "errors": [name for name in __all__ if name.endswith(("Error", "Warning"))],
    "graph": ["Graph", "Node"],
    "io": ["read_graph", "write_graph"],
    "model.api": ["Model", "build_model", "solve"],
    "model.largest_batch": ["LargestBatch", "max_batch"],
    "model.least_memory": ["LeastMemory", "min_memory"],
    "model.explain": ["Explanation", "explain"],
    "sweeping": ["Sweep", "read_sweep", "sweep"],
    "model.judge": ["simulate"],
    "model.record": ["Progress"],
    "result": ["Result", "read_plan"],
    "schedule": ["Schedule", "Step"],
    "simulator": ["Replay"],
    "storage": ["Storage"],
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
