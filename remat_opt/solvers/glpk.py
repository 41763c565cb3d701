"""GLPK."""

import math
import re
from types import MappingProxyType
from typing import Any

from pyomo.opt import TerminationCondition

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.request import Request
from remat_opt.solvers.through_pyomo import LegacyAdapter


class Glpk(LegacyAdapter):
    name = pyomo_name = "glpk"
    program = "glpsol"
    install = "apt-get install glpk-utils"
    controls = controls(time_limit="tmlim", gap="mipgap", seed="seed")
    # Its presolve can call a model infeasible whose sizes differ by orders of magnitude.
    careful_options = MappingProxyType({"nointopt": "", "nopresol": ""})

    def options_for(self, request: Request, seconds: float) -> dict[str, Any]:
        """It takes whole seconds."""
        return super().options_for(request, seconds if seconds == math.inf else max(1, int(seconds)))

    def read_ending(self, ending: Any, log: str, timed_out: bool) -> Any:
        """Only its log tells that it has reached the gap, or found the model infeasible in presolve."""
        if re.search("HAS NO (PRIMAL FEASIBLE|FEASIBLE|INTEGER)", log):
            return TerminationCondition.infeasible
        return TerminationCondition.optimal if "RELATIVE MIP GAP TOLERANCE REACHED" in log else ending
