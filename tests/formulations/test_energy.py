"""The least energy under a deadline: its default for transfers, and small graphs against the oracle."""

import json
import math

import pytest

import remat_opt as ro
from remat_opt.core.problem import Problem, make_rules
from remat_opt.heuristics.exhaustive_on_channels import search_on_channels
from tests.support.channels import optimum, small_case, time_of
from tests.support.graphs import altered
from tests.support.rules import random_constraints

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

ENERGY = {"objective": "energy", "max_slowdown": 1.2}
UNTIMED = altered(ro.examples.chain(4), cost_energy=1, page_in_energy=0.25, page_out_energy=0.25)
CHAIN = altered(UNTIMED, page_in_time=1, page_out_time=1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ro.solve(CHAIN, 4, "adaptive-offload", **ENERGY),
        lambda: ro.solve(CHAIN, 4, "offload", **ENERGY),
        lambda: ro.solve(CHAIN, 4, "adaptive-offload", order="list", **ENERGY),
        lambda: ro.build_model(CHAIN, 4, "offload", **ENERGY).solve(),
        lambda: ro.sweep(CHAIN, [4], ["adaptive-offload"], workers=1, **ENERGY)[0].plan,
    ],
)
def test_the_default_plan_meets_its_deadline_on_one_channel(call):
    plan = call()
    assert (plan.channels, plan.overlap, plan.paging_cost > 0) == (1, False, True)
    assert time_of(CHAIN, plan.schedule, 1) <= 1.2 * CHAIN.base_cost


def test_so_it_does_on_the_command_line(cli):
    arguments = "example:edge-vgg --budget 60% --storage raspberry-pi-4 --objective energy --json"
    plans = [
        json.loads(cli("solve", *f"{arguments} {x}".split())[1]) for x in ("", "--overlap", "--no-overlap")
    ]
    assert [(plan["channels"], plan["overlap"]) for plan in plans] == [
        (1, False),
        (None, True),
        (None, False),
    ]


def test_a_bare_schedule_is_judged_on_one_channel_and_a_plan_by_its_own_rule():
    ideal = ro.solve(CHAIN, 3, "adaptive-offload", overlap=True, **ENERGY)
    assert ro.simulate(CHAIN, ideal).valid
    judged = ro.simulate(CHAIN, ideal.schedule, 3, **ENERGY)
    assert (judged.valid, judged.time) == (False, time_of(CHAIN, ideal.schedule, 1))


@pytest.mark.parametrize("method", [None, "checkmate", "greedy"])
def test_a_method_that_does_not_page_gets_no_channel(method):
    plan = ro.solve(CHAIN, 5, method, **ENERGY)
    assert (plan.channels, plan.overlap, plan.cost) == (None, False, 10)


def test_transfers_need_times_only_under_a_deadline():
    plan = ro.solve(UNTIMED, 4, "adaptive-offload", objective="energy")
    assert (plan.cost, plan.overlap) == (10, False)
    with pytest.raises(ro.GraphError, match=r"page_in_time.*overlap=True"):
        ro.solve(UNTIMED, 4, "adaptive-offload", **ENERGY)
    with pytest.raises(ro.GraphError, match="page_in_time"):
        ro.simulate(UNTIMED, plan, max_slowdown=1.2)


@pytest.mark.parametrize("reorder", [False, True])
@pytest.mark.parametrize("channels", [0, 1, 2])
def test_small_graphs_are_settled_as_by_the_oracle(channels, reorder):
    for seed in range(12):
        graph, budget = small_case(seed + 100 * channels)
        deadline = graph.base_cost + seed % 6
        rules = {"channels": channels} if channels else {"overlap": False}
        rules |= {"objective": "energy", "max_slowdown": deadline / graph.base_cost, "reorder": reorder}
        result = ro.solve(graph, budget, "adaptive-offload", **rules, work_limit=5, seed=0)
        truth = optimum(graph, budget, channels, reorder=reorder, deadline=deadline)
        assert (result.status, result.cost) == (
            ("infeasible", None) if truth == math.inf else ("optimal", truth)
        )


@pytest.mark.parametrize("channels", [1, 2])
def test_the_search_on_channels_finds_the_least_time_and_keeps_constraints(channels):
    def search(graph, budget, constraints=None):
        rules = make_rules(channels=channels, constraints=constraints)
        return search_on_channels(
            Problem(graph, budget, rules), recompute=True, cutoff=math.inf, max_states=10**6
        )

    for seed in range(15):
        graph, budget = small_case(seed)
        bound, schedule = search(graph, budget)
        assert bound == time_of(graph, schedule, channels) == optimum(graph, budget, channels)
        constraints, plain_rules = random_constraints(graph, budget, seed)
        higher, schedule = search(graph, budget, constraints)
        assert higher >= bound
        assert schedule is None or plain_rules.are_kept_by(graph, schedule)
