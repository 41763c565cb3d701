"""The Pyomo model of one problem: built when first needed, and watched for a user's changes."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pyomo.environ as pyo

from remat_opt.clock import OutOfTime
from remat_opt.formulations import Formulation
from remat_opt.formulations.scale import scale_of
from remat_opt.problem import Problem

# Pyomo logs whatever a rule raises as an error, which a deadline is not.
logging.getLogger("pyomo.core").addFilter(lambda _: not isinstance(sys.exception(), OutOfTime))


class Workbench:
    def __init__(self, problem: Problem, formulation: Formulation) -> None:
        self.problem, self.formulation = problem, formulation
        self._block = pyo.ConcreteModel(name=formulation.name)
        self._whole = False
        self._lent = False
        self._as_written: tuple[int, int] | None = None

    @property
    def block(self) -> pyo.ConcreteModel:
        if not self._whole:
            with self.rewriting():
                for component in list(self._block.component_objects(descend_into=False)):
                    self._block.del_component(component)
                self._block.problem, self._block.scale = self.problem, scale_of(self.problem)
                self.formulation.build(self._block, self.problem)
        return self._block

    @property
    def is_built(self) -> bool:
        return self._whole

    def lend(self) -> pyo.ConcreteModel:
        """The model for the user, who may change it from now on."""
        block = self.block
        if not self._lent:
            self._lent, self._as_written = True, _signature(block)
        return block

    def user_changes(self) -> tuple[bool, bool]:
        """Whether the user has changed the constraints or variables, and whether the objective."""
        if self._as_written is None:
            return False, False
        constraints, objective = _signature(self._block)
        return constraints != self._as_written[0], objective != self._as_written[1]

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Around a formulation's own changes. A relaxation that is stopped halfway is built afresh."""
        changed = any(self.user_changes())
        collecting = gc.isenabled()
        gc.disable()  # it would scan the growing model again and again
        self._whole = self._whole and not self.formulation.is_relaxation
        try:
            yield
            self._whole = True
        finally:
            if collecting:
                gc.enable()
            if self._lent and not changed:
                self._as_written = _signature(self._block)


def _signature(block: pyo.Block) -> tuple[int, int]:
    """Hashes of what restricts the solutions, and of the objective."""
    rows = block.component_data_objects((pyo.Constraint, pyo.SOSConstraint), active=True)
    columns = block.component_data_objects(pyo.Var)
    objectives = block.component_data_objects(pyo.Objective, active=True)
    return (
        hash(
            (
                tuple((id(row), id(getattr(row, "expr", None))) for row in rows),
                tuple((id(x), x.bounds, x.is_continuous(), x.fixed and (x.value,)) for x in columns),
                tuple(map(id, block.component_objects(active=True))),
            )
        ),
        hash(tuple((id(objective.expr), objective.sense) for objective in objectives)),
    )
