"""A linear Pyomo model as a sparse matrix.

Pyomo's own compiler does this too, but cannot be stopped at a deadline.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.core as pyo
from pyomo.core.base.var import VarData
from pyomo.core.expr import (
    EqualityExpression,
    InequalityExpression,
    LinearExpression,
    MonomialTermExpression,
    NegationExpression,
    SumExpression,
)
from pyomo.core.expr.numvalue import is_potentially_variable
from pyomo.repn import generate_standard_repn

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Floats
from remat_opt.errors import SolverError
from remat_opt.solvers.values import only_objective

_INFINITE, _DROPPED, _TOLERANCE = 1e20, 1e-9, 1e-6  # HiGHS's own
_NUMBERS = (int, float)
_SUMS = (LinearExpression, SumExpression)
_COMPARISONS = (InequalityExpression, EqualityExpression)


class Matrix:
    """Minimise `costs . x + offset` with `row_lower <= A x <= row_upper`, A stored by rows."""

    def __init__(self, model: pyo.ConcreteModel) -> None:
        self.variables: list[Any] = []
        self._columns: dict[int, int] = {}
        self.starts, self.indices = [0], list[int]()
        self.rows: list[Any] = []
        values, lowers, uppers = list[float](), list[float](), list[float]()
        if any(True for _ in model.component_data_objects(pyo.SOSConstraint, active=True)):
            raise SolverError("HiGHS takes no SOS constraints. Rewrite them with binaries, or use 'scip'.")
        for constraint in model.component_data_objects(pyo.Constraint, active=True):
            check_time()
            relation, terms = constraint.expr, dict[int, float]()
            # With a constant on the left, Pyomo turns a row round, which decides the sign of its dual.
            if type(relation) in _COMPARISONS and is_potentially_variable(relation.args[0]):
                left, right = relation.args
                constant = self._collect(left, 1.0, terms, constraint)
                constant += self._collect(right, -1.0, terms, constraint)
                lower, upper = 0 if type(relation) is EqualityExpression else None, 0
            else:
                lower, body, upper = constraint.to_bounded_expression(evaluate_bounds=True)
                constant = self._collect(body, 1.0, terms, constraint)
            self.rows.append(constraint)
            self.indices += terms
            values += terms.values()
            self.starts.append(len(self.indices))
            lowers.append(-math.inf if lower is None else lower - constant)
            uppers.append(math.inf if upper is None else upper - constant)
        objective = only_objective(model)
        self.sign = 1 if objective.is_minimizing() else -1
        costs: dict[int, float] = {}
        self.offset = self._collect(objective.expr, self.sign, costs, objective)
        self.costs = [costs.get(column, 0.0) for column in range(len(self.variables))]
        if not all(abs(cost) < _INFINITE for cost in self.costs):
            raise SolverError(f"{objective.name} has a coefficient that is not below 1e20. Scale it down.")
        self.values, self.row_lower, self.row_upper = (
            np.array(x, np.float64) for x in (values, lowers, uppers)
        )
        self.row_scales = self._scale_rows()

    def _scale_rows(self) -> Floats:
        """By powers of two, where a row is in a unit such as FLOPs. HiGHS would refuse it, or overlook it."""
        row_of = np.repeat(np.arange(len(self.rows)), np.diff(self.starts))
        largest = np.zeros(len(self.rows))
        self._refuse(
            row_of[~np.isfinite(self.values)], "a coefficient that is not a finite number. Correct it"
        )
        is_nan = np.isnan(self.row_lower) | np.isnan(self.row_upper)
        self._refuse(np.flatnonzero(is_nan), "a constant that is not a finite number. Correct it")
        np.maximum.at(largest, row_of, np.abs(self.values))
        exponents = np.frexp(largest)[1]
        scales = np.ldexp(1.0, np.select([exponents > 40, exponents < -20], [20 - exponents, -exponents]))
        self.values *= scales[row_of]
        self.row_lower *= scales
        self.row_upper *= scales
        if (tiny := np.flatnonzero((np.abs(self.values) <= _DROPPED) & (self.values != 0))).size:
            reach = np.abs(self.bounds).max(axis=0)[np.array(self.indices)[tiny]]
            matters = np.abs(self.values[tiny]) * reach > _TOLERANCE
            self._refuse(
                row_of[tiny[matters]], "a coefficient so small that HiGHS drops it. Rescale its variable"
            )
        return scales

    def _refuse(self, rows: Any, fault: str) -> None:
        if len(rows):
            raise SolverError(f"The row {self.rows[rows[0]].name} has {fault}.")

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        """The variables' lower bounds, and their upper ones."""
        lower, upper = np.array([variable.bounds for variable in self.variables], np.float64).T  # None is NaN
        return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)

    def load(self, solution: Sequence[float]) -> None:
        for variable, value in zip(self.variables, solution, strict=True):
            variable.set_value(value, skip_validation=True)

    def bound_from(self, prices: Floats) -> float:
        """Lagrange's bound, which is true for any prices on the rows. Every variable must have bounds."""
        side = np.where(prices > 0, self.row_lower, self.row_upper)
        prices, side = (np.where(np.isfinite(side) & np.isfinite(prices), x, 0) for x in (prices, side))
        charged = np.repeat(prices, np.diff(self.starts)) * self.values
        reduced = self.costs - np.bincount(self.indices, charged, len(self.variables))
        return float(self.offset + prices @ side + reduced @ np.where(reduced > 0, *self.bounds))

    def _collect(self, expression: Any, factor: float, terms: dict[int, float], owner: Any) -> float:
        """Add `factor` times an expression to `terms`, and return its constant.

        Plain sums, which is what the built-in models write, are read here at a third of Pyomo's time.
        """
        constant = 0.0
        for term in expression.args if type(expression) in _SUMS else (expression,):
            kind, weight = type(term), factor
            if kind is MonomialTermExpression and type(term.args[0]) in _NUMBERS:
                weight, term = factor * term.args[0], term.args[1]
                kind = type(term)
            if kind is VarData:
                if term.fixed:
                    constant += weight * term.value
                    continue
                column = self._columns.get(id(term))
                if column is None:
                    column = self._columns[id(term)] = len(self.variables)
                    self.variables.append(term)
                terms[column] = terms.get(column, 0.0) + weight
            elif kind in _NUMBERS:
                constant += factor * term
            elif kind is NegationExpression:
                constant += self._collect(term.args[0], -factor, terms, owner)
            elif kind in _SUMS:
                constant += self._collect(term, factor, terms, owner)
            else:
                constant += self._collect_general(term, weight, terms, owner)
        return constant

    def _collect_general(self, expression: Any, factor: float, terms: dict[int, float], owner: Any) -> float:
        general = generate_standard_repn(expression, quadratic=False)
        if general.nonlinear_expr is not None:
            raise SolverError(f"{owner.name} is not linear, which HiGHS needs. Linearise it, or use 'scip'.")
        for variable, coefficient in zip(general.linear_vars, general.linear_coefs, strict=True):
            column = self._columns.setdefault(id(variable), len(self.variables))
            if column == len(self.variables):
                self.variables.append(variable)
            terms[column] = terms.get(column, 0.0) + factor * coefficient
        return factor * general.constant
