import dataclasses
import json
import math

import pytest

import remat_opt as ro
from tests.support.checks import assert_sound
from tests.support.graphs import random_case
from tests.support.oracle import least_budget, optimum, staged_optimum


@pytest.mark.parametrize(("method", "oracle"), [("adaptive", optimum), ("checkmate", staged_optimum)])
@pytest.mark.parametrize("max_overhead", [None, 0.2])
def test_least_memory_equals_exhaustive_search(method, oracle, max_overhead):
    for seed in range(20):
        graph, _ = random_case(seed, operations=(5, 7))
        allowed = 1e300 if max_overhead is None else graph.base_cost * (1 + max_overhead) * (1 + 1e-12)
        truth = least_budget(graph, lambda budget: oracle(graph, budget) <= allowed)  # noqa: B023
        answer = ro.min_memory(graph, max_overhead, method=method)
        assert (answer.status, answer.peak_ram, answer.peak_bound) == ("optimal", truth, truth), seed
        assert answer.plan.cost == pytest.approx(oracle(graph, truth), rel=1e-4)
        assert_sound(graph, answer.plan)


def test_largest_batch_equals_exhaustive_search():
    def at(graph, batch):
        nodes = [
            dataclasses.replace(n, cost_ram=n.cost_ram * batch, workspace=n.workspace * batch)
            for n in graph.nodes
        ]
        return ro.Graph(nodes, graph.edges, fixed_ram=graph.fixed_ram)

    for seed in range(25):
        graph, _ = random_case(seed, operations=(5, 7))
        budget = graph.budget_bytes("750%")
        forward = sum(node.cost_cpu for node in graph.nodes if not node.backward)
        allowed, truth = (graph.base_cost + forward) * (1 + 1e-12), 7
        while optimum(at(graph, truth + 1), budget) <= allowed:
            truth += 1
        answer = ro.max_batch(graph, budget)
        assert (answer.status, answer.batch_size, answer.batch_bound) == ("optimal", truth, truth), seed
        assert answer.plain_batch_size == 7
        assert_sound(answer.graph, answer.plan)


def test_the_batch_that_a_graph_was_measured_at():
    answers = [ro.max_batch(ro.examples.vgg16(size), "8GiB", size, max_overhead=math.inf) for size in (8, 16)]
    assert answers[0].gain > 1.3
    assert abs(answers[0].batch_size - answers[1].batch_size) <= 1  # their inputs, in fixed_ram, differ


def test_no_batch_fits(cli):
    assert (
        ro.max_batch("example:chain:4", 2).batch_size,
        cli("max-batch", "example:chain:4", "--budget", 2)[0],
    ) == (0, 1)


def test_the_commands(cli, tmp_path):
    plan, graph = tmp_path / "plan.json", tmp_path / "graph.json"
    least = json.loads(cli("min-memory", "example:chain:8", "--max-overhead", 0.3, "--json")[1])
    assert (least["peak_ram"], least["peak_bound"], least["plan"]["cost"]) == (5, 5, 22)
    status, out, _ = cli(
        "max-batch", "example:chain:8", "--budget", 100, "--output", plan, "--graph-output", graph
    )
    assert (status, "largest batch 20, optimal" in out) == (0, True)
    assert cli("check", graph, plan)[0] == 0


def test_latency_can_make_a_larger_batch_fit_where_a_smaller_does_not():
    graph = ro.Graph(
        [ro.Node("x", 1, 10, recomputable=False), ro.Node("b", 1, 10), ro.Node("d", 1, 0)],
        [("x", "d")],
        seconds_per_cost=1,
    )
    storage = ro.Storage(read_bandwidth=1e9, write_bandwidth=1e9, read_latency=12, write_latency=12)
    assert ro.max_batch(graph, 100, max_overhead=0.85, storage=storage).batch_bound == 10
