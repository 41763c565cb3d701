import networkx as nx
import pytest

import remat_opt as ro
from tests.support import twin
from tests.support.graphs import random_graph, small


@pytest.mark.parametrize("seed", range(20))
def test_round_trips_keep_every_attribute(seed, tmp_path):
    graph = random_graph(seed, paging=True)
    ro.write_graph(graph, tmp_path / "graph.json")
    assert ro.read_graph(tmp_path / "graph.json") == graph
    assert ro.Graph.from_networkx(graph.to_networkx()) == graph


def test_ids_and_unknown_attributes_are_kept_as_given():
    source = nx.DiGraph(name="mixed", note="kept")
    source.add_node(1, cost_cpu=1, cost_ram=1, op="add")
    source.add_node("1", cost_cpu=1, cost_ram=1)
    source.add_edge(1, "1")
    back = ro.Graph.from_networkx(source).to_networkx()
    assert dict(back.nodes(data=True)) == dict(source.nodes(data=True))
    assert back.graph["note"] == "kept"
    assert [step.node for step in ro.solve(source, 2).schedule if step.action == "compute"] == [1, "1"]


def test_given_order_is_the_stable_topological_sort():
    sizes, reads = dict.fromkeys("dcab", 1), {"d": "a"}
    assert small(sizes, reads).order == ("c", "a", "d", "b")
    assert small(sizes, reads, order=list("badc")).order == ("b", "a", "d", "c")


def test_results_of_one_operation_have_their_own_lifetimes():
    nodes = [
        ro.Node("norm", 1, 10),
        ro.Node("mean", 0, 1, produced_by="norm"),
        ro.Node("a", 1, 2),
        ro.Node("b", 1, 11),
    ]
    graph = ro.Graph(nodes, [("norm", "a"), ("mean", "b"), ("a", "b")])
    assert graph.order == ("norm", "a", "b")
    assert graph.base_peak == 1 + 2 + 11


@pytest.mark.parametrize("seed", range(20))
def test_base_peak_is_that_of_the_plain_run(seed):
    graph = random_graph(seed)
    result = ro.solve(graph, "100%")
    assert (result.status, result.overhead, result.stats["rounds"]) == ("optimal", 0, 0)
    assert max(twin.replay(graph, result.schedule).timeline) == graph.base_peak


def test_a_graph_is_immutable():
    with pytest.raises(AttributeError):
        ro.examples.chain(2).fixed_ram = 1


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (8_000_000, 8_000_000),
        (8e9, 8 * 10**9),
        ("8GiB", 8 * 2**30),
        ("8 GB", 8 * 10**9),
        ("1.5kb", 1500),
        ("70%", 17),
    ],
)
def test_budgets(budget, expected):
    assert small({"a": 11}, {}, fixed_ram=10).budget_bytes(budget) == expected


@pytest.mark.parametrize(
    "budget", [-1, 0.7, "", "8G", "1,5GB", "lots", None, True, float("nan"), float("inf")]
)
def test_bad_budgets(budget):
    with pytest.raises(ro.BudgetError):
        ro.examples.chain(2).budget_bytes(budget)


@pytest.mark.parametrize(("name", "weights"), [("vgg16", 138.4e6), ("resnet50", 25.6e6)])
def test_examples_have_the_published_parameter_counts(name, weights):
    graph = getattr(ro.examples, name)(batch_size=1)
    assert (graph.fixed_ram / 4 - 3 * 224 * 224) / 2 == pytest.approx(weights, rel=0.003)


@pytest.mark.parametrize("name", ["chain:30", "vgg16", "resnet50", "unet", "transformer:4"])
def test_examples_can_be_planned(name):
    result = ro.solve(f"example:{name}", "70%")
    assert result.status == "optimal"
    assert result.overhead > 0
