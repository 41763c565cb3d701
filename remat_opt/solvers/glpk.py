"""GLPK."""

import math
import random
import re
from types import MappingProxyType
from typing import Any

import pyomo.core as pyo

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.request import Request
from remat_opt.solvers.through_pyomo import LegacyAdapter

_IN_THE_LOG = {
    "HAS NO (PRIMAL FEASIBLE|FEASIBLE|INTEGER)": "infeasible",
    "HAS NO DUAL FEASIBLE|HAS UNBOUNDED": "infeasibleOrUnbounded",
    "RELATIVE MIP GAP TOLERANCE REACHED": "optimal",
}


class Glpk(LegacyAdapter):
    name = pyomo_name = "glpk"
    program = "glpsol"
    install = "apt-get install glpk-utils"
    controls = controls(time_limit="tmlim", gap="mipgap", seed="seed")
    # Its presolve can call a model infeasible whose sizes differ by orders of magnitude.
    careful_options = MappingProxyType({"nointopt": "", "nopresol": ""})
    most_seconds = 2_000_000  # it counts milliseconds in 32 bits

    def options_for(self, request: Request, seconds: float) -> dict[str, Any]:
        """It takes whole seconds."""
        return super().options_for(request, seconds if seconds == math.inf else max(1, int(seconds)))

    def keywords_for(self, model: pyo.ConcreteModel, request: Request) -> dict[str, Any]:
        """Its search draws no random numbers, so a seed shuffles the rows, whose order breaks its ties."""
        if request.seed is None:
            return {}
        rows = list(model.component_data_objects(pyo.Constraint, active=True))
        return {"row_order": random.Random(request.seed).sample(rows, len(rows))}

    def read_ending(self, ending: str, solver: Any, timed_out: bool) -> str:
        """Only its log tells that it has reached the gap, or what it found in presolve."""
        return next((found for words, found in _IN_THE_LOG.items() if re.search(words, solver._log)), ending)
