import math

import highspy
import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.formulations import Checkmate
from tests.support.checks import assert_consistent, assert_sound
from tests.support.graphs import CHAIN_OPTIMA, random_case, small
from tests.support.oracle import optimum, staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")


@pytest.mark.parametrize(("length", "budget"), CHAIN_OPTIMA)
def test_chain_optima(length, budget):
    result = ro.solve(ro.examples.chain(length), budget, "checkmate")
    assert (result.status, result.cost, result.bound_class) == (
        "optimal",
        CHAIN_OPTIMA[length, budget],
        "staged",
    )


@pytest.mark.parametrize("batch", range(2))
def test_equals_exhaustive_search_of_staged_schedules(batch):
    for seed in range(150 * batch, 150 * (batch + 1)):
        graph, budget = random_case(seed)
        result, truth = ro.solve(graph, budget, Checkmate(bare=True)), staged_optimum(graph, budget)
        assert assert_consistent(graph, result, truth) == (truth < math.inf), seed
        assert result.status != "infeasible" or optimum(graph, budget) == math.inf


def test_no_staged_schedule_is_not_infeasibility():
    graph = small({"a": 3, "b": 3, "c": 3, "d": 1, "e": 2}, {"c": "a", "d": "ab", "e": "bcd"})
    result = ro.solve(graph, 9, "checkmate")
    assert result.status == "no_solution"
    assert "staged" in result.message
    assert ro.solve(graph, 9).cost == 7


def computed(result):
    return [step.node for step in result.schedule if step.action == "compute"]


def test_a_users_constraint_binds():
    model = ro.build_model("example:chain:4", 4, "checkmate")
    block = model.pyomo
    block.never_rerun_0 = pyo.Constraint(expr=sum(block.R[t, v] for t, v in block.R if v == 0) == 1)
    result = model.solve(warm_start=ro.solve(model.graph, 4).schedule)
    assert (result.status, computed(result).count(0)) == ("optimal", 1)
    assert result.cost > 11


def test_a_users_constraint_binds_when_the_graph_fits_as_it_is():
    model = ro.build_model("example:chain:4", 100, "checkmate")
    model.pyomo.R[8, 1].fix(1)
    model.pyomo.S[8, 3].fix(1)
    result = model.solve()
    assert (result.cost, computed(result).count(1)) == (10, 2)
    steps = list(result.schedule)
    assert 3 in ro.simulate(model.graph, result).resident_at(steps.index(("compute", 7)))


def test_contradictory_constraints_prove_nothing_about_the_graph():
    model = ro.build_model("example:chain:4", 100, "checkmate")
    model.pyomo.impossible = pyo.Constraint(expr=model.pyomo.R[3, 0] >= 2)
    assert model.solve().status == "no_solution"


def test_a_users_objective_gives_no_bound():
    model = ro.build_model("example:chain:4", 6, "checkmate")
    model.pyomo.cost.expr = sum(model.pyomo.S.values())
    result = model.solve()
    assert (result.status, result.lower_bound) == ("feasible", None)


@pytest.mark.parametrize("suffix", ["mps", "lp"])
def test_an_exported_model_has_the_same_optimum(tmp_path, suffix):
    path = tmp_path / f"model.{suffix}"
    ro.build_model("example:chain:4", 4, "checkmate").write(path)
    highs = highspy.Highs()
    highs.readModel(str(path))
    highs.run()
    assert highs.getObjectiveValue() == pytest.approx(11)


def test_the_lp_relaxation_is_at_least_as_tight_as_the_papers():
    block = ro.build_model("example:chain:8", 4, "checkmate").pyomo
    pyo.TransformationFactory("core.relax_integer_vars").apply_to(block)
    pyo.SolverFactory("highs").solve(block)
    assert 22 - 1e-6 <= pyo.value(block.cost) <= 26


@pytest.mark.parametrize("rule", ["every-operation", "sinks"])
def test_looser_stage_rules_reorder(rule):
    graph = small({"a": 4, "b": 4, "c": 1, "d": 1, "e": 1}, {"c": "a", "d": "b", "e": "cd"})
    with pytest.raises(ro.OptionError, match="reorder"):
        ro.build_model(graph, 6, Checkmate(stage_rule=rule))
    result = ro.solve(graph, 6, Checkmate(stage_rule=rule), reorder=True)
    assert (result.status, result.cost, result.bound_class) == ("optimal", 5, "any-order")
    for seed in range(12):
        graph, budget = random_case(seed, operations=(4, 5))
        result = ro.solve(graph, budget, Checkmate(stage_rule=rule), reorder=True)
        assert_consistent(graph, result, optimum(graph, budget, reorder=True))
        assert (result.cost or math.inf) * (1 - 1e-4) <= staged_optimum(graph, budget) or result.cost == 0


def test_a_perturbed_solve_claims_no_bound():
    result = ro.solve("example:chain:4", 4, Checkmate(perturbation=0.01, perturbation_seed=3))
    assert (result.status, result.cost, result.lower_bound) == ("feasible", 11, 9)


def test_a_limited_first_solve_is_followed_by_the_full_one():
    graph = ro.examples.chain(8)
    result = ro.solve(graph, 5, Checkmate(first_solve_within=ro.solve(graph, 3).schedule))
    assert (result.status, result.cost, result.stats["rounds"]) == ("optimal", 22, 2)
    assert_sound(graph, result)


@pytest.mark.parametrize("method", ["checkmate", "adaptive"])
def test_an_encoded_schedule_satisfies_every_constraint(method):
    for seed in range(60):
        graph, budget = random_case(seed)
        model = ro.build_model(graph, budget, method)
        if schedule := model.solve().schedule:
            assert model.formulation.encode(model.pyomo, model.pyomo.context.problem, schedule), seed
            assert all(row.slack() > -1e-6 for row in model.pyomo.component_data_objects(pyo.Constraint))
        else:
            assert staged_optimum(graph, budget) == math.inf
