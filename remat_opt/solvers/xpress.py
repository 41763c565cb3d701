"""FICO Xpress."""

from contextlib import AbstractContextManager
from typing import Any

from remat_opt.solvers.adapter import controls
from remat_opt.solvers.aside import Call
from remat_opt.solvers.through_pyomo import ModernAdapter, replacing_attribute


class Xpress(ModernAdapter):
    name = "xpress"
    pyomo_name = "xpress_direct"
    module = "xpress"
    install = "pip install xpress"
    controls = controls(".time_limit", ".rel_gap", ".threads", "randomseed", "maxnode", ".warmstart")
    most_threads = 256

    def stoppable(self, solver: Any, call: Call) -> AbstractContextManager[None]:
        create = solver._create_xpress_model

        def create_and_note(*arguments: Any) -> tuple[Any, ...]:
            import xpress

            problem, *rest = create(*arguments)
            call.cancel = lambda: problem.interrupt(xpress.StopType.USER)
            return problem, *rest

        return replacing_attribute(solver, "_create_xpress_model", create_and_note)
