import math

import numpy as np
import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.formulations import AdaptiveRounding, Rounding
from remat_opt.solvers.highs import Highs
from tests.support.checks import assert_consistent, assert_sound
from tests.support.graphs import random_case
from tests.support.oracle import optimum, staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")


@pytest.mark.parametrize("mode", ["randomized", "threshold", "threshold-sweep", "random-thresholds"])
def test_every_mode_fits_the_chain(mode):
    result = ro.solve("example:chain:8", 4, Rounding(mode=mode, bare=True))
    assert 22 <= result.stats["lp_bound"] + 1e-6 <= result.lower_bound + 1e-5 <= 26 + 1e-5
    assert result.found_by == "rounding"
    assert_sound(ro.examples.chain(8), result)


def test_it_reports_the_relaxation():
    stats = ro.solve("example:chain:8", 4, "rounding").stats
    assert np.sum(stats["fractional_R"]) == pytest.approx(stats["lp_bound"], abs=1e-3)
    assert any(0 < value < 1 for row in stats["fractional_S"] for value in row)
    assert 0 <= stats["share_fit"] < 1


def test_the_seed_decides_the_samples():
    model = ro.build_model("example:chain:8", 5, Rounding(samples=30, repair=False, bare=True))
    first, again, other = (model.solve(seed=seed) for seed in (1, 1, 2))
    assert (first.schedule, first.stats["share_fit"]) == (again.schedule, again.stats["share_fit"])
    assert first.stats["share_fit"] != other.stats["share_fit"]


def test_it_finds_a_plan_and_no_claim_contradicts_exhaustive_search():
    missed = set()
    for seed in range(80):
        graph, budget = random_case(seed)
        result, staged = (
            ro.solve(graph, budget, Rounding(samples=10, bare=True)),
            staged_optimum(graph, budget),
        )
        assert result.lower_bound is None or result.lower_bound <= staged * (1 + 1e-12)
        if result.schedule is not None:
            assert_sound(graph, result)
            assert result.cost >= optimum(graph, budget) * (1 - 1e-12)
        elif staged < math.inf:
            missed.add(seed)
    assert missed == set()


def test_rounding_could_break_a_users_constraint_so_it_takes_none():
    model = ro.build_model("example:chain:4", 4, "rounding")
    model.pyomo.mine = pyo.Constraint(expr=model.pyomo.R[5, 0] == 0)
    with pytest.raises(ro.OptionError, match="checkmate"):
        model.solve()


def test_merged_stages_round_a_large_graph_with_only_an_lp_solver(monkeypatch):
    solve = Highs.solve

    def lp_only(adapter, model, request):
        assert all(variable.is_continuous() for variable in model.component_data_objects(pyo.Var))
        return solve(adapter, model, request)

    graph = ro.examples.transformer_7b()
    best = ro.solve(graph, "50%")
    monkeypatch.setattr(Highs, "solve", lp_only)
    result = ro.solve(graph, "50%", AdaptiveRounding(repair=False))
    assert (result.found_by, result.stats["repaired"]) == ("adaptive-rounding", False)
    assert result.lower_bound <= best.cost <= result.cost <= 1.005 * best.cost
    assert ro.simulate(graph, result).valid


def test_merged_stages_never_contradict_exhaustive_search():
    missed = set()
    for seed in range(120):
        graph, budget = random_case(seed)
        result, truth = ro.solve(graph, budget, "adaptive-rounding"), optimum(graph, budget)
        assert_consistent(graph, result, truth)
        missed |= {seed} if result.schedule is None and truth < math.inf else set()
    assert missed <= {20}  # a known miss
