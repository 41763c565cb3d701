import json
import math

import pytest

import remat_opt as ro
from remat_opt.formulations import AdaptiveOffload, Checkmate, Offload
from remat_opt.solvers import SOLVERS
from tests.support.checks import assert_consistent, need_solver
from tests.support.graphs import altered, random_case
from tests.support.oracle import optimum, staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

FORMS = [Offload, AdaptiveOffload]
CHAIN = altered(ro.examples.chain(4), page_in_time=0.75, page_out_time=0.75)


def actions(result, action):
    return [step.node for step in result.schedule if step.action == action]


@pytest.mark.parametrize("form", FORMS)
def test_chain_values(form):
    results = [ro.solve(CHAIN, budget, form.name) for budget in (2, 3, 4)]
    assert [(r.status, r.cost) for r in results] == [("infeasible", None), ("optimal", 13), ("optimal", 11)]
    assert results[1].compute_cost + results[1].paging_cost == 13
    assert results[1].paging_cost == 1.5 * len(actions(results[1], "page_in")) > 0


def test_the_full_model_itself_frees_nothing_that_is_absent(monkeypatch):
    monkeypatch.setattr("remat_opt.engine.session.prove_by_counting", lambda *_, **__: None)
    assert "No staged schedule" in ro.solve(CHAIN, 2, "offload").message


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("method", ["offload", "adaptive-offload", "rounding"])
def test_every_solver(method, solver):
    need_solver(solver)
    assert ro.solve(CHAIN, 3, method, solver=solver).cost == (15 if method == "rounding" else 13)


def test_the_adaptive_form_equals_exhaustive_search():
    for seed in range(80):
        graph, budget = random_case(seed, operations=(4, 6), paging=True)
        truth = optimum(graph, budget, paging=True)
        assert assert_consistent(graph, ro.solve(graph, budget, "adaptive-offload"), truth) == (
            truth < math.inf
        )


def test_the_full_form_equals_exhaustive_search_of_staged_schedules():
    for seed in range(80):
        graph, budget = random_case(seed, operations=(4, 6), paging=True)
        truth = staged_optimum(graph, budget, paging=True)
        assert assert_consistent(graph, ro.solve(graph, budget, Offload(bare=True)), truth) == (
            truth < math.inf
        ), seed


def test_without_paging_it_is_checkmate():
    for seed in range(30):
        graph, budget = random_case(seed)
        ours, theirs = (ro.solve(graph, budget, form) for form in (Offload(paging=False), Checkmate()))
        assert (ours.status, ours.cost) == (theirs.status, theirs.cost)


@pytest.mark.parametrize("form", FORMS)
def test_without_recomputation(form):
    result = ro.solve(CHAIN, 3, form(recompute=False))
    assert result.cost == optimum(CHAIN, 3, paging=True, recompute=False)
    assert len(actions(result, "compute")) == 9


@pytest.mark.parametrize("form", FORMS)
def test_energy_under_a_limit_on_time(form):
    graph = altered(CHAIN, cost_energy=1, page_in_energy=5, page_out_energy=5)

    def least_energy(**rules):
        return ro.solve(graph, 4, form(), objective="energy", **rules)

    assert least_energy().cost == 11  # two reruns
    assert least_energy(max_slowdown=10 / 9, overlap=True).cost == 20  # one rerun and one tensor paged
    assert least_energy(max_slowdown=1, overlap=True).cost == 29  # transfers take no time
    assert least_energy(max_slowdown=1, overlap=False).schedule is None


@pytest.mark.parametrize("form", FORMS)
def test_a_storage_prices_transfers_and_limits_them(form, tmp_path):
    def plan(capacity):
        storage = ro.Storage(read_bandwidth=8, write_bandwidth=4, read_latency=0.125, capacity=capacity)
        return ro.solve(ro.examples.chain(4), 4, form(), storage=storage)

    assert [plan(capacity).cost for capacity in (None, 1, 0)] == [10, 10.5, 11]
    plan(1).save(tmp_path / "plan.json")
    saved = ro.read_plan(tmp_path / "plan.json")
    assert ro.simulate("example:chain:4", saved).cost == 10.5
    assert "capacity" in ro.simulate("example:chain:4", plan(None), storage=saved.storage).message


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ({}, "page_in_time"),
        ({"objective": "energy"}, "cost_energy"),
        ({"method": "checkmate", "storage": "nvme"}, "page"),
    ],
)
def test_missing_data_is_named(options, missing):
    with pytest.raises(ro.RematError, match=missing):
        ro.solve("example:chain:4", 3, **{"method": "adaptive-offload", **options})


def test_the_fallback_pages():
    graph = altered(ro.examples.resnet50(), recomputable=False)
    result = ro.solve(graph, "30%", storage="pcie", time_limit=0)
    assert (result.found_by, result.compute_cost) == ("greedy", pytest.approx(graph.base_cost))


def test_the_full_form_has_poets_variables():
    block = ro.build_model(CHAIN, 3, "offload").pyomo
    assert all(len(block.component(name)) for name in ("Sram", "Ssd", "Min", "Mout"))


@pytest.mark.parametrize("method", ["checkmate", "offload", "rounding"])
def test_a_graph_too_large_for_a_full_model_is_refused(method):
    def line(count):
        return ro.Graph(ro.Node(index, 1, 1, page_in_time=1, page_out_time=1) for index in range(count))

    assert ro.solve(line(400), 1, method).status == "optimal"
    with pytest.raises(ro.OptionError, match="adaptive"):
        ro.build_model(line(401), 1, method)
    assert ro.solve(line(401), 1, Checkmate(max_operations=None)).status == "optimal"


def test_storage_on_the_command_line(cli):
    arguments = ("--budget", "60%", "--storage", "pcie", "--set", "recompute=false", "--json")
    plan = json.loads(cli("solve", "example:unet", *arguments)[1])
    assert (plan["method"], plan["compute_cost"]) == ("adaptive-offload", plan["base_cost"])
