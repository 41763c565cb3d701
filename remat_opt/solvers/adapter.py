"""What an adapter is: all that is particular to one solver."""

import importlib.util
import math
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import pyomo.core as pyo

from remat_opt.solvers.request import Outcome, Request

NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})
_TOLERANCE = re.compile(r"tol(?!.*gap)|^(dual|primal|integer)T", re.IGNORECASE)
_LOOSE = 1e-4
_SEEDS = 2_000_000_000  # Gurobi takes no more


def _is_loose(tolerance: Any) -> bool:
    try:
        return float(tolerance) > _LOOSE
    except (TypeError, ValueError):
        return False


def controls(
    time_limit: str | None = None,
    gap: str | None = None,
    threads: str | None = None,
    seed: str | None = None,
    work_limit: str | None = None,
    warm_start: str | None = None,
) -> Mapping[str, str]:
    """The solver's own name for each control that it honours."""
    return {control: option for control, option in locals().items() if option is not None}


class Adapter(ABC):
    name: str
    install = ""  # the command that installs it
    module: str | None = None  # what must be importable for it to run
    program: str | None = None  # or be on the path
    controls: Mapping[str, str] = NO_OPTIONS
    defaults = NO_OPTIONS  # raw options that it always gets, unless the user sets them
    most_threads = 1024
    most_seconds: float = 1e9
    # If not empty, its "infeasible" is believed only if a second solve with these options agrees.
    careful_options = NO_OPTIONS
    # Raw options with which it may discard the optimum, or stop short of it and not say so.
    pruning_options = re.compile(r"cut_?off|cutup|obj\w*(bound|lim|diff)|increment", re.IGNORECASE)

    @property
    def installed(self) -> bool:
        if self.module is not None:
            return importlib.util.find_spec(self.module) is not None
        return self.program is None or shutil.which(self.program) is not None

    def check_options(self, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse a raw option before any work, if the solver can tell."""

    def prunes(self, options: Mapping[str, Any]) -> bool:
        """Whether, with these raw options, its bound and its "infeasible" prove nothing."""
        return any(
            self.pruning_options.search(str(name)) or (_TOLERANCE.search(str(name)) and _is_loose(value))
            for name, value in options.items()
        )

    @abstractmethod
    def solve(self, model: pyo.ConcreteModel, request: Request) -> Outcome:
        """Solve, and load any solution into the variables."""

    def options_for(self, request: Request, seconds: float) -> dict[str, Any]:
        """A request under the solver's own names."""
        values = {
            "time_limit": None if seconds == math.inf else min(seconds, self.most_seconds),
            "gap": float(request.gap),
            "threads": request.threads and min(request.threads, self.most_threads),
            "seed": request.seed and request.seed % _SEEDS,
            "work_limit": request.nodes,
        }
        named = {
            self.controls[c]: value for c, value in values.items() if value is not None and c in self.controls
        }
        return {**self.defaults, **named, **request.options}
