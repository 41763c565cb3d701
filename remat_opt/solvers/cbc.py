"""COIN-OR's CBC."""

import re
from types import MappingProxyType
from typing import Any

from pyomo.opt import TerminationCondition

from remat_opt.errors import OptionError
from remat_opt.solvers.adapter import controls
from remat_opt.solvers.through_pyomo import LegacyAdapter


class Cbc(LegacyAdapter):
    name = pyomo_name = program = "cbc"
    install = "apt-get install coinor-cbc"
    controls = controls("sec", "ratioGap", "threads", "randomCbcSeed", "maxNodes", "warmstart")
    defaults = MappingProxyType({"timeMode": "elapsed"})
    pruning_options = re.compile(r"^-*(cuto|inc|allow|ratio|dualB)", re.IGNORECASE)  # it takes abbreviations

    def read_ending(self, ending: Any, log: str, timed_out: bool) -> Any:
        if refused := re.search(r"No match for (\S+)", log):  # it carries on without the option
            raise OptionError(f"The solver 'cbc' has no option {refused[1]!r}. Check its name.")
        # At its time limit it can call a feasible model infeasible.
        is_doubtful = timed_out and ending == TerminationCondition.infeasible
        return TerminationCondition.unknown if is_doubtful else ending
