"""A linear Pyomo model as a sparse matrix.

Pyomo's own compiler does this too, but cannot be stopped at a deadline.
"""

import math
from typing import Any

import pyomo.environ as pyo
from pyomo.repn import generate_standard_repn

from remat_opt.clock import check_time
from remat_opt.errors import SolverError


class Matrix:
    """Minimise `costs . x + offset` with `row_lower <= A x <= row_upper`, A stored by rows."""

    def __init__(self, model: pyo.ConcreteModel) -> None:
        self.variables: list[Any] = []
        self._columns: dict[int, int] = {}
        self.starts, self.indices, self.values = [0], list[int](), list[float]()
        self.row_lower: list[float] = []
        self.row_upper: list[float] = []
        if any(True for _ in model.component_data_objects(pyo.SOSConstraint, active=True)):
            raise SolverError("HiGHS takes no SOS constraints. Rewrite them with binaries, or use 'scip'.")
        for constraint in model.component_data_objects(pyo.Constraint, active=True):
            check_time()
            lower, body, upper = constraint.to_bounded_expression(evaluate_bounds=True)
            columns, coefficients, constant = self._linear(body, constraint)
            self.indices += columns
            self.values += coefficients
            self.starts.append(len(self.indices))
            self.row_lower.append(-math.inf if lower is None else lower - constant)
            self.row_upper.append(math.inf if upper is None else upper - constant)
        objectives = list(model.component_data_objects(pyo.Objective, active=True))
        if len(objectives) != 1:
            raise SolverError(f"The model has {len(objectives)} active objectives. Keep exactly one active.")
        sign = 1 if objectives[0].is_minimizing() else -1
        columns, coefficients, self.offset = self._linear(sign * objectives[0].expr, objectives[0])
        self.costs = [0.0] * len(self.variables)
        for column, coefficient in zip(columns, coefficients, strict=True):
            self.costs[column] = coefficient

    def _linear(self, expression: Any, owner: Any) -> tuple[list[int], tuple[float, ...], float]:
        terms = generate_standard_repn(expression, quadratic=False)
        if terms.nonlinear_expr is not None:
            raise SolverError(f"{owner.name} is not linear, which HiGHS needs. Linearise it, or use 'scip'.")
        columns = []
        for variable in terms.linear_vars:
            column = self._columns.setdefault(id(variable), len(self.variables))
            if column == len(self.variables):
                self.variables.append(variable)
            columns.append(column)
        return columns, terms.linear_coefs, terms.constant
