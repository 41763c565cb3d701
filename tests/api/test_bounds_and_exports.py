"""What a researcher takes away: LP bounds and duals, matrices, and models for solvers that run elsewhere."""

import subprocess

import highspy
import numpy as np
import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.constraints import Keep, Linear, MaxReruns, PhaseBudget
from remat_opt.formulations import Checkmate
from remat_opt.solvers import SOLVERS
from tests.support import twin
from tests.support.checks import need_solver
from tests.support.graphs import altered, random_case
from tests.support.oracle import optimum, staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

CHAIN = "example:chain:8"
FORMS = ["adaptive", "adaptive-offload", "adaptive-rounding", "checkmate", "offload", "rounding"]
SIZE = 10**6

# a and b wait through `peak` for their readers. Dropping a costs 3 for SIZE bytes, and dropping b costs 5.
WAITING = ro.Graph(
    [
        ro.Node(name, cost, size, page_in_time=9, page_out_time=9)
        for name, cost, size in [
            ("a", 3, SIZE),
            ("b", 5, SIZE),
            ("peak", 1, 4 * SIZE),
            ("x", 1, 0),
            ("y", 1, 0),
        ]
    ],
    [("a", "x"), ("b", "y")],
)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("short", "extra", "price"), [(0.25, 0.75, 3), (1.5, 5.5, 5)])
def test_the_lp_is_the_fractional_knapsack_and_a_byte_has_its_price(form, short, extra, price):
    relaxation = ro.build_model(WAITING, int((6 - short) * SIZE), form).relax()
    assert (relaxation.status, relaxation.lower_bound) == ("optimal", pytest.approx(11 + extra, rel=1e-6))
    assert relaxation.price_per_byte == pytest.approx(price / SIZE)
    assert relaxation.covers.paging == ("offload" in form)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("form", ["adaptive", "checkmate"])
def test_every_solver_gives_the_bound_and_all_but_scip_the_prices(solver, form):
    need_solver(solver)
    model = ro.build_model(WAITING, int(5.5 * SIZE), form, constraints=[Keep("peak"), MaxReruns(9)])
    if form == "checkmate":
        model.pyomo.little_a = pyo.Constraint(
            expr=sum(model.pyomo.R[t, k] for t, k in model.pyomo.R if k == 0) <= 1.25
        )
    relaxation = model.relax(solver)
    extra, price = (0.25 * 3 + 0.25 * 5, 5) if form == "checkmate" else (1.5, 3)
    assert relaxation.lower_bound == pytest.approx(11 + extra, rel=1e-6)
    if solver == "scip":
        assert relaxation.duals is None
        return
    assert (relaxation.price_per_byte, relaxation.constraint_prices) == (
        pytest.approx(price / SIZE),
        (None, 0),
    )
    assert relaxation.duals.get("little_a") == (pytest.approx(-2) if form == "checkmate" else None)


@pytest.mark.parametrize("form", ["adaptive", "checkmate"])
def test_a_constraints_price_is_in_its_own_unit(form):
    def relax(constraint):
        return ro.build_model(
            WAITING,
            int(4.5 * SIZE) if isinstance(constraint, Linear) else "100%",
            form,
            constraints=[constraint],
        ).relax()

    phase = relax(PhaseBudget(int(5.5 * SIZE), "peak", "peak"))
    assert (phase.constraint_prices, phase.price_per_byte) == (pytest.approx((3 / SIZE,)), 0)
    # Of 1.5 reruns, a may take 0.75: each unit of weight more trades half of b for half of a.
    weighted = relax(Linear({"a": 4, "b": 2}, at_most=4.5))
    assert weighted.lower_bound == pytest.approx(11 + 0.75 * 3 + 0.75 * 5, rel=1e-5)
    assert weighted.constraint_prices == pytest.approx((1.0,))


def test_a_cap_that_forbids_outright_has_no_price_and_a_slack_phase_has_none_to_pay():
    constraints = [MaxReruns(0, "a"), PhaseBudget(9 * SIZE, "x", "y")]
    assert ro.build_model(WAITING, int(5.5 * SIZE), constraints=constraints).relax().constraint_prices == (
        None,
        0,
    )


def test_no_lp_bound_is_above_exhaustive_search():
    for seed in range(60):
        graph, budget = random_case(seed)
        for form, truth in (("adaptive", optimum), ("checkmate", staged_optimum)):
            relaxation, least = ro.build_model(graph, budget, form).relax(), truth(graph, budget)
            assert (
                least == np.inf
                if relaxation.status == "infeasible"
                else relaxation.lower_bound <= least * (1 + 1e-9)
            )


def test_relaxing_leaves_the_model_as_it_was():
    model = ro.build_model(CHAIN, 4, "checkmate")
    block = model.pyomo
    assert 22 - 1e-6 <= model.relax().lower_bound < 26
    result = model.solve()
    assert (result.cost, result.covers.constrained, block.R[5, 0].is_binary()) == (26, False, True)


def test_an_lp_that_is_no_bound_says_so():
    assert ro.build_model(CHAIN, 4, Checkmate(perturbation=0.1)).relax().lower_bound is None
    assert ro.build_model(CHAIN, 4, "checkmate").relax(time_limit=0).status == "unfinished"


def test_matrices_agree_with_the_twin_for_any_plan():
    for seed in range(40):
        graph, budget = random_case(seed, paging=True)
        plan = ro.solve(graph, budget, "adaptive-offload" if seed % 2 else "adaptive", reorder=seed % 3 == 0)
        if plan.schedule is None:
            continue
        steps, found, done, stage = list(plan.schedule), ro.matrices(graph, plan), set(), -1
        expected, ended = [np.zeros_like(matrix) for matrix in found], True
        for number, (action, node) in enumerate([*steps, ("compute", None)]):
            if action == "compute" and ended:
                stage, ended = stage + 1, False
                for tensor in twin.replay(graph, steps[:number], reorder=True).resident:
                    expected[1][stage, graph.tensor_index(tensor)] = 1
            if action == "compute" and node is not None:
                expected[0][stage, graph.operation_index(node)] += 1
                ended, done = node not in done, done | {node}
            elif action.startswith("page"):
                expected[2 if action == "page_in" else 3][stage, graph.tensor_index(node)] += 1
        assert all((ours == theirs).all() for ours, theirs in zip(found, expected, strict=True)), seed


def test_the_matrices_of_a_full_models_plan_satisfy_the_papers_rows():
    graph = ro.examples.chain(8)
    R, S, _, _ = ro.matrices(graph, ro.solve(graph, 4, "checkmate"))
    assert (R.sum(), R.diagonal().all(), np.triu(R, 1).any()) == (26, True, False)
    assert all((R[:, v] <= R[:, u] + S[:, u]).all() for u, v in graph.edges)
    assert (S[1:] <= S[:-1] + R[:-1]).all()


def by_highs(model, solution):
    highs = highspy.Highs()
    highs.readModel(str(model))
    highs.run()
    highs.writeSolution(str(solution), 0)


def by_scip(model, solution):
    from pyscipopt import Model

    scip = Model()
    scip.readProblem(str(model))
    scip.optimize()
    scip.writeBestSol(str(solution))


def by_gurobi(model, solution):
    import gurobipy

    gurobi = gurobipy.read(str(model))
    gurobi.optimize()
    gurobi.write(str(solution))


def by_cplex(model, solution):
    import cplex

    problem = cplex.Cplex(str(model))
    problem.solve()
    problem.solution.write(str(solution))


def by_cbc(model, solution):
    subprocess.run(["cbc", model, "solve", "solution", solution], check=True)


def by_glpk(model, solution):
    subprocess.run(
        ["glpsol", "--lp" if model.suffix == ".lp" else "--freemps", model, "--output", solution], check=True
    )


@pytest.mark.parametrize("suffix", ["mps", "lp"])
@pytest.mark.parametrize("outside", [by_highs, by_scip, by_gurobi, by_cplex, by_cbc, by_glpk])
def test_an_outside_solver_reads_the_model_and_its_solution_is_judged(outside, suffix, tmp_path):
    need_solver(outside.__name__.removeprefix("by_"))
    graph = altered(ro.examples.chain(4), cost_ram=10**7 + 1, page_in_time=0.75, page_out_time=0.75)

    def build():
        return ro.build_model(graph, 3 * (10**7 + 1), "offload", constraints=[MaxReruns(3)])

    build().write(tmp_path / f"model.{suffix}")
    outside(tmp_path / f"model.{suffix}", tmp_path / "model.sol")
    result = build().read_solution(tmp_path / "model.sol")
    assert (result.status, result.cost, result.lower_bound) == ("feasible", 13, None)
    assert ro.simulate(graph, result).valid


def test_a_solution_that_does_not_fit_is_no_success(tmp_path):
    ro.build_model(CHAIN, 6, "checkmate").write(tmp_path / "model.mps")
    by_highs(tmp_path / "model.mps", tmp_path / "model.sol")
    result = ro.build_model(CHAIN, 5, "checkmate").read_solution(tmp_path / "model.sol")
    assert (result.status, "lowest peak reached is 6 B" in result.message) == ("no_solution", True)
    changed = ro.build_model(CHAIN, 6, "checkmate")
    changed.pyomo.few = pyo.Constraint(expr=sum(changed.pyomo.R.values()) <= 18)
    assert "break a row" in changed.read_solution(tmp_path / "model.sol").message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Infeasible - objective value 0\n", "names no variable"),
        ("Infeasible - objective value 0\n 0 R(5_0) 0.5 0\n", "no integer solution"),
        ("R(99_3) 1\n", "this model lacks"),
        ("R(5_0) 1\nS(3_0)", "the value ''"),
        ("R(5_0) 1\nR(5_0) 0\n", "two values"),
    ],
)
def test_a_faulty_solution_file_is_refused(text, message, tmp_path):
    (tmp_path / "model.sol").write_text(text)
    with pytest.raises(ro.PlanError, match=message):
        ro.build_model(CHAIN, 6, "checkmate").read_solution(tmp_path / "model.sol")
