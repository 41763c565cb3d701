"""No option, tolerance or warm start makes a solver's answer prove more than it does."""

import math

import highspy
import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.formulations import (
    Checkmate,
)
from remat_opt.solvers import SOLVERS
from remat_opt.solvers.highs import Highs
from tests.support.checks import assert_consistent, need_solver
from tests.support.graphs import small, wide_case
from tests.support.oracle import staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")


@pytest.fixture(params=SOLVERS)
def solver(request):
    need_solver(request.param)
    return request.param


CUTOFFS = {
    "highs": "objective_bound",
    "cbc": "cutoff",
    "gurobi": "Cutoff",
    "cplex": "mip_tolerances_uppercutoff",
    "xpress": "mipabscutoff",
}


@pytest.mark.parametrize("name", CUTOFFS)
@pytest.mark.parametrize("warm", [False, True])
def test_a_raw_cutoff_proves_nothing(name, warm):
    need_solver(name)
    start = ro.solve("example:chain:4", 3).schedule if warm else None
    result = ro.solve(
        "example:chain:4", 4, "checkmate", solver=name, options={CUTOFFS[name]: 1.0}, warm_start=start
    )
    assert result.status in ("feasible", "no_solution")
    assert (result.lower_bound, "No staged" in result.message) == (9, False)
    assert "raw options" in result.message


def test_infeasible_under_an_unknown_raw_option_is_checked_without_it(monkeypatch):
    solve = Highs.solve
    monkeypatch.setattr(
        Highs,
        "solve",
        lambda self, model, request: (
            ro.solvers.Outcome(finished=True, bound=math.inf)
            if request.options
            else solve(self, model, request)
        ),
    )
    assert ro.solve("example:chain:4", 4, "checkmate", options={"presolve": "off"}).cost == 11


@pytest.mark.parametrize("own_tolerance", [False, True])
def test_a_budget_that_is_met_to_the_byte_among_sizes_of_nine_magnitudes(solver, own_tolerance, monkeypatch):
    if (
        own_tolerance and solver == "scip"
    ):  # so that only the second solve stands between it and a false claim
        monkeypatch.setattr(SOLVERS[solver], "defaults", {})
    facts = [(7e-5, 13342), (0.085, 109011511), (8840, 2416014553), (5354, 79259), (379, 46552), (159, 25)]
    facts += [(0.03, 7175774), (0.008, 8)]
    nodes = [ro.Node(k, *fact, output=k in (1, 2, 7), recomputable=k != 6) for k, fact in enumerate(facts)]
    edges = [(0, 1), (1, 2), (2, 3), (2, 4), (3, 4), (2, 5), (4, 5), (1, 6), (5, 6), (0, 7), (6, 7)]
    cases = [(ro.Graph(nodes, edges), 109011511 + 2416014553 + 8), *map(wide_case, range(200, 215))]
    for graph, budget in cases:
        result, truth = (
            ro.solve(graph, budget, Checkmate(bare=True), solver=solver),
            staged_optimum(graph, budget),
        )
        assert assert_consistent(graph, result, truth) == (truth < math.inf)


def with_a_binary_of_the_users(budget):
    model = ro.build_model("example:chain:8", budget, "checkmate")
    block = model.pyomo
    block.reruns = pyo.Var(range(8), within=pyo.Binary)
    block.unused = pyo.Var(within=pyo.Binary)
    block.link = pyo.Constraint(
        [(t, k) for t, k in block.R if k < min(t, 8)], rule=lambda b, t, k: b.R[t, k] <= b.reruns[k]
    )
    return model


def test_a_warm_start_that_leaves_out_a_users_binary(solver):
    if "warm_start" in SOLVERS[solver].controls:
        result = with_a_binary_of_the_users(6).solve(
            solver, warm_start=ro.solve("example:chain:8", 3).schedule
        )
    else:
        result = with_a_binary_of_the_users(6).solve(solver)
    assert (result.status, result.cost, result.lower_bound) == ("optimal", 21, 21)


def test_highs_is_never_given_a_partial_start(monkeypatch):
    """It would search for the missing values first, and report that search's bound as the model's."""
    starts, set_solution = [], highspy.Highs.setSolution
    start = ro.solve("example:chain:8", 3).schedule

    def record(highs, count, *arrays):
        starts.append(count == highs.getNumCol())
        return set_solution(highs, count, *arrays)

    monkeypatch.setattr(highspy.Highs, "setSolution", record)
    with_a_binary_of_the_users(4).solve(warm_start=start, work_limit=0.01)
    assert starts == [True]


def test_cplex_infeasible_or_unbounded_is_infeasible(monkeypatch):
    need_solver("cplex")
    from cplex._internal._subinterfaces import SolutionInterface

    get_status = SolutionInterface.get_status
    monkeypatch.setattr(
        SolutionInterface, "get_status", lambda self: {103: 119}.get(s := get_status(self), s)
    )
    graph = small({"a": 3, "b": 3, "c": 3, "d": 1, "e": 2}, {"c": "a", "d": "ab", "e": "bcd"})
    assert "No staged schedule" in ro.solve(graph, 9, "checkmate", solver="cplex").message
