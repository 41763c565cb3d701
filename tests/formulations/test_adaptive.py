import math
import random

import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.core.problem import Problem
from remat_opt.formulations import Adaptive
from remat_opt.heuristics.exhaustive import search_exhaustively
from remat_opt.methods.assistance import Assistance
from remat_opt.methods.milp import Milp
from tests.support.checks import assert_consistent
from tests.support.graphs import CHAIN_OPTIMA, altered, random_case, small
from tests.support.oracle import least_budget, optimum


@pytest.mark.parametrize(("length", "budget"), CHAIN_OPTIMA)
def test_chain_optima(length, budget):
    result = ro.build_model(ro.examples.chain(length), budget).solve("highs")
    cost = CHAIN_OPTIMA[length, budget]
    assert (result.status, result.cost, result.lower_bound) == ("optimal", cost, cost)
    assert result.bound_class == "given-order"


def test_the_oracle_gives_the_chain_optima():
    assert [optimum(ro.examples.chain(4), budget) for budget in range(2, 7)] == [math.inf, 15, 11, 10, 9]


@pytest.mark.parametrize("batch", range(4))
def test_equals_exhaustive_search(batch):
    for seed in range(150 * batch, 150 * (batch + 1)):
        graph, budget = random_case(seed)
        result, truth = ro.solve(graph, budget), optimum(graph, budget)
        assert assert_consistent(graph, result, truth) == (truth < math.inf), seed
        assert result.status in ("optimal", "infeasible"), seed


@pytest.mark.parametrize("seed", range(15))
def test_one_byte_either_side_of_the_least_budget(seed):
    graph, _ = random_case(seed, operations=(5, 6))
    least = least_budget(graph, lambda budget: optimum(graph, budget) < math.inf)
    assert ro.solve(graph, least).status == "optimal"
    assert ro.solve(graph, least - 1).status == "infeasible"


# Known misses: the relaxation accepts a burst that overflows, and no refinement can show it that.
NEED_HEURISTICS = {1010, 1047, 1050, 1058, 1065, 1067, 1070, 1079, 1084, 1089, 1090, 1106, 1107}
NEED_HEURISTICS |= {1123, 1125, 1130, 1134, 1136, 1143, 1171, 1172, 1186, 1187, 1188, 1191}


def test_the_relaxation_alone_settles_small_graphs():
    alone = Assistance(greedy=False, repair=False, annealing=False, exhaustive_tensors=0)
    unsettled = set()
    for seed in range(1000, 1200):
        graph, budget = random_case(seed, operations=(7, 9))
        result = ro.solve(graph, budget, Milp(Adaptive(), assistance=alone), work_limit=0.5)
        assert_consistent(graph, result, optimum(graph, budget))
        assert result.found_by in (None, "adaptive", "given order")
        if result.status not in ("optimal", "infeasible"):
            unsettled.add(seed)
    assert unsettled <= NEED_HEURISTICS


def test_an_impossible_budget_that_the_relaxation_accepts(monkeypatch):
    monkeypatch.setattr("remat_opt.methods.refuting.FIRST_REFUTING_STEPS", 0)
    result = ro.solve(small({"a": 2, "b": 1, "c": 2, "d": 1}, {"b": "a", "c": "a", "d": "bc"}), 4)
    assert (result.status, result.schedule, result.cost) == ("infeasible", None, None)
    assert "lowest peak reached is 5 B" in result.message


@pytest.mark.parametrize(
    ("graph", "budget", "reason"),
    [
        (ro.examples.chain(4), 2, "operation 5 needs 3 B"),
        (small(dict.fromkeys("abc", 2), {}, outputs="abc", fixed_ram=1), 6, "outputs need 6 B"),
        (altered(ro.examples.chain(4), recomputable=False), 5, "cannot be recomputed"),
        (ro.examples.vgg16(), 800, "did you mean '800MB'"),
    ],
)
def test_infeasibility_explains_itself(graph, budget, reason):
    result = ro.solve(graph, budget)
    assert result.status == "infeasible"
    assert reason in result.message


@pytest.mark.parametrize("change", ["constraint", "fix", "objective"])
def test_a_change_to_the_relaxation_is_refused(change):
    model = ro.build_model("example:chain:4", 4)
    block = model.pyomo
    assert model.solve().cost == 11
    rerun = next(iter(block.R.values()))
    if change == "constraint":
        block.mine = pyo.Constraint(expr=rerun == 0)
    elif change == "fix":
        rerun.fix(0)
    else:
        block.cost.expr = rerun
    with pytest.raises(ro.OptionError, match="checkmate"):
        model.solve()


def test_a_model_that_was_only_read_solves_again():
    model = ro.build_model("example:chain:8", 4)
    assert model.pyomo.nvariables() > 0
    assert [model.solve().cost for _ in range(2)] == [26, 26]


def test_the_library_prints_nothing(capfd):
    ro.solve("example:unet", "60%")
    assert capfd.readouterr() == ("", "")


def test_the_exhaustive_search_equals_the_oracle_with_large_workspaces():
    for seed in range(150):
        rng = random.Random(seed)
        graph, _ = random_case(seed, operations=(7, 9))
        nodes = [
            ro.Node(op, rng.randint(1, 9), rng.randint(1, 6), workspace=rng.choice([0, 0, 7, 10]))
            for op in graph.order
        ]
        graph = ro.Graph(nodes, [(u, v) for u, v in graph.edges if u in graph.order])
        problem = Problem(graph, graph.base_peak - rng.randint(1, 6))
        verdict = search_exhaustively(
            problem, recompute=True, paging=False, cutoff=math.inf, max_states=10**6
        )
        assert verdict.bound == optimum(graph, problem.budget)


def test_a_rerun_that_fits_only_before_the_next_first_run():
    facts = [
        (9, 1, 0),
        (2, 2, 0),
        (2, 3, 7),
        (5, 1, 0),
        (2, 4, 7),
        (6, 6, 0),
        (1, 1, 10),
        (7, 4, 0),
        (1, 2, 0),
    ]
    nodes = [ro.Node(index, cost, size, workspace=room) for index, (cost, size, room) in enumerate(facts)]
    graph = ro.Graph(nodes, [(0, 3), (1, 5), (0, 6), (0, 7), (6, 7), (1, 8), (4, 8), (5, 8), (7, 8)])
    assert ro.solve(graph, 20).cost == optimum(graph, 20) == 39
