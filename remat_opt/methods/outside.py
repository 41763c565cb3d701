"""Exchanging a model and its solution with a solver that runs elsewhere."""

from pathlib import Path

import pyomo.core as pyo
from pyomo.core.base.label import TextLabeler

from remat_opt._support.files import PathLike, replacing
from remat_opt.core.schedule import as_schedule
from remat_opt.engine.method import Method
from remat_opt.engine.session import Session
from remat_opt.errors import OptionError, PlanError
from remat_opt.io.solutions import read_values
from remat_opt.methods.pyomo_model import PyomoModel
from remat_opt.simulator import replay
from remat_opt.solvers import holds

_MODEL_SUFFIXES = (".lp", ".mps", ".nl")
_PRINTED_DIGITS = 1e-2  # GLPK's report has six, and U runs into the thousands


def write_model(model: PyomoModel, path: PathLike) -> None:
    suffix = Path(path).suffix
    if suffix not in _MODEL_SUFFIXES:
        raise OptionError(f"Cannot tell the format of {path}. End it in one of {', '.join(_MODEL_SUFFIXES)}.")
    with replacing(path) as scratch:
        block, options = model.whole(), {} if suffix == ".nl" else {"symbolic_solver_labels": True}
        if suffix == ".mps":  # GLPK rejects the section that states the sense, and minimising is the default
            goals = block.component_data_objects(pyo.Objective, active=True)
            options["skip_objective_sense"] = all(goal.is_minimizing() for goal in goals)
        block.write(str(scratch), io_options=options)


class OutsideSolution(Method):
    """Judges the values in a file. What that solver claimed of them is not taken over."""

    alternative = None
    takes_storage = True

    def __init__(self, model: PyomoModel, path: PathLike) -> None:
        self.model, self.path = model, path
        self.pages, self.recomputes = model.formulation.pages, model.formulation.recomputes

    @property
    def name(self) -> str:
        return self.model.formulation.name

    def prepare(self, session: Session) -> None:
        label = TextLabeler()
        variables = {label(x): x for x in self.model.whole().component_data_objects(pyo.Var)}
        values = read_values(self.path, variables)
        for name, variable in variables.items():
            if not variable.fixed:
                variable.set_value(values.get(name, 0.0), skip_validation=True)  # most files leave out zeros

    def run(self, session: Session) -> None:
        block = self.model.whole()
        if any(self.model.changes()):
            session.customise()
            if not holds(block, tolerance=_PRINTED_DIGITS):
                session.notes.append("The values break a row of the model as it is now.")
                return
        schedule = as_schedule(self.model.formulation.decode(block, session.problem))
        if not (judged := replay(session.problem, schedule))._complete:
            raise PlanError(
                f"{self.path} holds no integer solution of this model: its values are no schedule. "
                f"{judged.message} Check the solver's status, and that the file is for this model."
            )
        session.enter(judged, "an outside solver")
