"""One block of the adaptive model stands for all that are like it."""

import dataclasses
import random

import pytest

import remat_opt as ro
from tests.support.checks import assert_consistent, assert_sound
from tests.support.graphs import altered, random_case
from tests.support.oracle import optimum


@pytest.fixture
def always_folding(monkeypatch):
    monkeypatch.setattr("remat_opt.formulations.adaptive.FOLDS_ABOVE", 0)
    monkeypatch.setattr("remat_opt.formulations.merged.repeats.LEAST_FOLDED_COPIES", 2)


def stack(seed, depth):
    """A random block, repeated, and a backward pass that reads the same tensors of each copy."""
    rng = random.Random(seed)
    block = [(rng.randint(1, 9), rng.randint(1, 4), rng.random() < 0.4, rng.random() < 0.6) for _ in range(3)]
    nodes, edges, saved = [ro.Node(0, 1, 1)], [], []
    for _ in range(depth):
        start = nodes[-1].id
        for index, (cost, size, skips, is_saved) in enumerate(block):
            nodes.append(ro.Node(name := len(nodes), cost, size))
            edges += [(name - 1, name)] + [(start, name)] * skips
            saved += [name] * (is_saved or index == 2)
    for read in reversed(saved):
        nodes.append(ro.Node(name := len(nodes), 1, 1))
        edges += [(name - 1, name), (read, name)]
    return ro.Graph(nodes, edges)


def test_the_model_of_a_deep_network_does_not_grow_with_its_depth():
    results = [ro.solve(f"example:transformer:{layers}", "50%", gap=1e-3) for layers in (100, 400)]
    assert [result.status for result in results] == ["optimal"] * 2
    assert results[0].stats["variables"] == results[1].stats["variables"] < 100


@pytest.mark.parametrize("paging", [False, True])
def test_folding_changes_no_optimum(paging, request):
    graphs = [altered(stack(seed, 4), page_in_time=2, page_out_time=1.5) for seed in range(12)]
    method = "adaptive-offload" if paging else "adaptive"
    plain = [ro.solve(graph, "75%", method) for graph in graphs]
    request.getfixturevalue("always_folding")
    for graph, expected in zip(graphs, plain, strict=True):
        result = ro.solve(graph, "75%", method)
        assert (result.status, result.cost) == (expected.status, expected.cost)
        assert_sound(graph, result)


@pytest.mark.usefixtures("always_folding")
def test_no_folded_bound_exceeds_exhaustive_search():
    for seed in range(100):
        graph, _ = random_case(seed, operations=(7, 9))
        alike = [
            dataclasses.replace(x, cost_ram=1, workspace=0, cost_cpu=int(x.produced_by is None))
            for x in graph.nodes
        ]
        graph = ro.Graph(alike, graph.edges)
        budget = graph.base_peak - 1 - seed % 2
        assert_consistent(graph, ro.solve(graph, budget), optimum(graph, budget))


def test_the_model_that_a_user_sees_has_every_tensor():
    model = ro.build_model("example:transformer:50", "50%")
    result = model.solve()
    assert result.stats["variables"] < 500 < model.pyomo.nvariables()
    assert model.relax().lower_bound <= result.cost
    assert model.solve().cost == pytest.approx(result.cost, rel=1e-4)
