"""Checking a model, and the values that its variables hold."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyomo.core as pyo
from pyomo.core.expr.numvalue import native_types
from pyomo.repn import generate_standard_repn

from remat_opt._support.clock import check_time
from remat_opt.errors import SolverError


def logical_parts(model: pyo.Block) -> list[str]:
    """The kinds of constraint in the model that MILP solvers cannot read, and that some overlook."""
    kinds = {kind.__name__ for kind in model.collect_ctypes(active=True)}
    return sorted(kinds & {"Disjunction", "LogicalConstraint", "Complementarity"})


def only_objective(model: pyo.Block) -> Any:
    objectives = list(model.component_data_objects(pyo.Objective, active=True))
    if len(objectives) != 1:
        raise SolverError(f"The model has {len(objectives)} active objectives. Keep exactly one active.")
    return objectives[0]


def require_numbers(model: pyo.Block) -> None:
    """Pyomo hands NaN on, and a solver may then overlook the row."""
    for part in (only_objective(model), *model.component_data_objects(pyo.Constraint, active=True)):
        check_time()
        terms = [part.expr]
        for term in terms:
            if type(term) not in native_types:
                terms += term.args if term.is_expression_type() else [term()] if term.is_fixed() else ()
            elif term != term:
                raise SolverError(f"{part.name} has a term that is not a finite number. Correct it.")


def has_bounded_objective(model: pyo.Block) -> bool:
    """Whether the variables' own bounds keep it from improving for ever."""
    from pyomo.contrib.fbbt.fbbt import compute_bounds_on_expr

    goal = only_objective(model)
    return compute_bounds_on_expr(goal.expr)[not goal.is_minimizing()] is not None


def holds(
    model: pyo.Block,
    tolerance: float = 1e-4,
    rows: Iterable[Any] | None = None,
    more_variables: Iterable[Any] = (),
) -> bool:
    """Whether the values are a solution, of all rows or of these. With a value missing, they are not."""
    if logical_parts(model) or pyo.SOSConstraint in model.collect_ctypes(active=True):
        return False  # not checked, and so not vouched for
    variables = chain(model.component_data_objects(pyo.Var), more_variables)
    if not all(_is_in_domain(x, tolerance) for x in variables if x.value is not None):
        return False
    for row in model.component_data_objects(pyo.Constraint, active=True) if rows is None else rows:
        check_time()
        lower, body, upper = row.to_bounded_expression(evaluate_bounds=True)
        value = pyo.value(body, exception=False)
        if value is None or not _is_within(value, lower, upper, tolerance):
            return False
        if not _is_within(value, lower, upper, 0):  # in a row of tiny units, a small miss is a large one
            unit = max(map(abs, generate_standard_repn(body, quadratic=False).linear_coefs), default=1)
            if not _is_within(value, lower, upper, tolerance * unit):
                return False
    return True


def _is_in_domain(variable: Any, tolerance: float) -> bool:
    is_whole = variable.is_continuous() or abs(variable.value - round(variable.value)) <= tolerance
    return is_whole and _is_within(variable.value, variable.lb, variable.ub, tolerance)


def _is_within(value: float, lower: float | None, upper: float | None, tolerance: float) -> bool:
    return (lower is None or value >= lower - tolerance) and (upper is None or value <= upper + tolerance)
