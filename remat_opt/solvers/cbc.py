"""COIN-OR's CBC."""

import re
from types import MappingProxyType
from typing import Any

from remat_opt.errors import OptionError
from remat_opt.solvers.adapter import controls
from remat_opt.solvers.request import Request
from remat_opt.solvers.through_pyomo import LegacyAdapter


class Cbc(LegacyAdapter):
    name = pyomo_name = program = "cbc"
    install = "apt-get install coinor-cbc"
    controls = controls("sec", "ratioGap", "threads", "randomCbcSeed", "maxNodes", "warmstart")
    defaults = MappingProxyType({"timeMode": "elapsed"})
    pruning_options = re.compile(r"^-*(cuto|inc|allow|ratio|dualB)", re.IGNORECASE)  # it takes abbreviations
    most_threads = 99  # the hundreds choose a mode

    def options_for(self, request: Request, seconds: float) -> dict[str, Any]:
        """It takes a seed of 0 for the time of day."""
        options = super().options_for(request, seconds)
        if request.seed is not None and "randomCbcSeed" not in request.options:
            options["randomCbcSeed"] += 1
        return options

    def read_ending(self, ending: str, solver: Any, timed_out: bool) -> str:
        if refused := re.search(r"No match for (\S+)", solver._log):  # it carries on without the option
            raise OptionError(f"The solver 'cbc' has no option {refused[1]!r}. Check its name.")
        # At its time limit it can call a feasible model infeasible.
        return "unknown" if timed_out and ending == "infeasible" else ending
