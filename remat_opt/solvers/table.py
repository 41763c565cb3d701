"""The solvers known by name: how to install and reach each, and what it calls each option."""

import importlib.util
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

CONTROLS = ("time_limit", "gap", "threads", "seed", "work_limit", "warm_start")


@dataclass(frozen=True)
class SolverSpec:
    """`controls` names the solver's own option for each control it honours.

    In Pyomo's newer interface (`v2`), a name that starts with a dot is a setting of the interface.
    """

    name: str
    interface: Literal["matrix", "v2", "legacy"]
    pyomo_name: str
    controls: Mapping[str, str]
    install: str = ""
    module: str | None = None
    program: str | None = None
    gap_message: str | None = None  # in its log, where it reports reaching the gap in no other way

    @property
    def installed(self) -> bool:
        if self.module is not None:
            return importlib.util.find_spec(self.module) is not None
        return self.program is None or shutil.which(self.program) is not None


def _controls(*names: str | None) -> dict[str, str]:
    return {control: name for control, name in zip(CONTROLS, names, strict=True) if name}


# Best first, which is the order that `auto` tries.
SOLVERS = {
    spec.name: spec
    for spec in (
        SolverSpec(
            "gurobi",
            "v2",
            "gurobi_persistent",  # the direct interface needs SciPy
            _controls(".time_limit", ".rel_gap", ".threads", "Seed", "NodeLimit", ".warmstart_discrete_vars"),
            install="pip install gurobipy",
            module="gurobipy",
        ),
        SolverSpec(
            "cplex",
            "legacy",
            "cplex_direct",
            _controls(
                "timelimit", "mip_tolerances_mipgap", "threads", "randomseed", "mip_limits_nodes", "warmstart"
            ),
            install="pip install cplex",
            module="cplex",
        ),
        SolverSpec(
            "xpress",
            "v2",
            "xpress_direct",
            _controls(".time_limit", ".rel_gap", ".threads", "randomseed", "maxnode", ".warmstart"),
            install="pip install xpress",
            module="xpress",
        ),
        SolverSpec(
            "highs",
            "matrix",
            "highs",
            _controls("time_limit", "mip_rel_gap", "threads", "random_seed", "mip_max_nodes", "setSolution"),
            install="pip install highspy",
            module="highspy",
        ),
        SolverSpec(
            "scip",
            "v2",
            "scip_direct",
            _controls(
                ".time_limit",
                ".rel_gap",
                ".threads",
                "randomization/randomseedshift",
                "limits/totalnodes",
                ".warmstart_discrete_vars",
            ),
            install="pip install pyscipopt",
            module="pyscipopt",
        ),
        SolverSpec(
            "cbc",
            "legacy",
            "cbc",
            _controls("sec", "ratioGap", "threads", "randomCbcSeed", "maxNodes", "warmstart"),
            install="apt-get install coinor-cbc",
            program="cbc",
        ),
        SolverSpec(
            "glpk",
            "legacy",
            "glpk",
            _controls("tmlim", "mipgap", None, "seed", None, None),
            install="apt-get install glpk-utils",
            program="glpsol",
            gap_message="RELATIVE MIP GAP TOLERANCE REACHED",
        ),
    )
}
