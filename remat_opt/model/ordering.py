"""Solving in an order other than the given one."""

from collections.abc import Callable
from dataclasses import replace

from remat_opt.model.infeasibility import explain_infeasibility
from remat_opt.problem import Problem
from remat_opt.result import Result
from remat_opt.scheduling.orders import list_order


def in_list_order(problem: Problem, solve: Callable[[Problem], Result]) -> Result:
    """Solve in list order, and restate the result for the user's own graph, where it is a reordering."""
    graph = problem.graph
    result = solve(replace(problem, graph=graph.with_order([graph.order[v] for v in list_order(problem)])))
    result = replace(result, reorder=True, bound_class="any-order", fingerprint=graph.fingerprint)
    if result.status == "infeasible" and explain_infeasibility(problem, may_evict_run_once=True):
        return result
    if result.cost is None:
        message = f"With list order as the given order: {result.message}"
        return replace(result, status="no_solution", lower_bound=problem.base_cost, message=message)
    status = "optimal" if result.cost == problem.base_cost else "feasible"
    return replace(result, status=status, lower_bound=problem.base_cost)  # type: ignore[arg-type]
