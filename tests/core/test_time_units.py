"""A graph's `seconds_per_cost`."""

import dataclasses
import json

import pytest

import remat_opt as ro
from remat_opt.cli import main


def in_nanoseconds(**attributes):
    graph = ro.examples.vgg16()
    nodes = [dataclasses.replace(node, cost_cpu=node.cost_cpu * 1e9) for node in graph.nodes]
    return ro.Graph(nodes, graph.edges, fixed_ram=graph.fixed_ram, **attributes)


@pytest.mark.filterwarnings("error")
def test_a_storage_takes_the_graphs_unit_unless_it_has_its_own():
    def solve(graph, storage):
        return ro.solve(graph, "80%", ro.formulations.AdaptiveOffload(recompute=False), storage=storage)

    expected = solve(ro.examples.vgg16(), "pcie").overhead
    stated = solve(in_nanoseconds(seconds_per_cost=1e-9), "pcie")
    assert (stated.overhead, stated.storage.seconds_per_cost) == (pytest.approx(expected, rel=1e-3), 1e-9)
    own = ro.Storage.preset("pcie", seconds_per_cost=1e-9)
    for graph in (in_nanoseconds(), in_nanoseconds(seconds_per_cost=1)):
        assert solve(graph, own).cost == stated.cost
    assert solve(in_nanoseconds(), ro.Storage.preset("pcie", seconds_per_cost=1)).overhead < 1e-6


@pytest.mark.parametrize(
    "call",
    [
        lambda graph: ro.solve(graph, "80%", storage="pcie"),
        lambda graph: ro.build_model(graph, "80%", storage="nvme", channels=1),
        lambda graph: ro.simulate(graph, [], storage="pcie"),
        lambda graph: ro.min_memory(graph, storage="pcie", time_limit=0.1),
        lambda graph: ro.sweep(graph, ["100%"], storage="pcie", workers=1),
    ],
)
def test_paging_is_not_timed_in_a_unit_that_nobody_stated(call):
    with pytest.raises(ro.OptionError, match="seconds_per_cost"):
        call(in_nanoseconds())


def test_energy_needs_a_unit_only_under_a_deadline():
    stated = ro.examples.edge_vgg()
    bare = ro.Graph(stated.nodes, stated.edges, fixed_ram=stated.fixed_ram)
    rules = {"storage": "raspberry-pi-4", "objective": "energy"}
    plan = ro.solve(bare, "60%", **rules)
    assert plan.cost == pytest.approx(ro.solve(stated, "60%", **rules).cost, rel=2e-4)
    assert ro.solve(bare, "60%", **rules, max_slowdown=1, overlap=True).one_channel_time is None
    with pytest.raises(ro.OptionError, match="seconds_per_cost"):
        ro.solve(bare, "60%", **rules, max_slowdown=1.1)
    with pytest.raises(ro.OptionError, match="seconds_per_cost"):
        ro.simulate(bare, plan, channels=1)


def test_a_saved_plan_that_assumed_seconds_is_judged_in_the_graphs_unit_if_it_has_one(tmp_path):
    made = ro.solve(in_nanoseconds(seconds_per_cost=1), "70%", storage="nvme", channels=2)
    (path := tmp_path / "plan.json").write_text(json.dumps(made.to_dict() | {"unit_assumed": True}))
    graph, plan = in_nanoseconds(seconds_per_cost=1e-9), ro.read_plan(path)
    true = ro.simulate(graph, plan.schedule, storage="nvme", channels=2)
    assert ro.simulate(graph, plan).cost == true.cost > 1.1 * plan.cost
    assert ro.simulate(in_nanoseconds(), plan).cost == plan.cost
    assert plan.to_dict()["unit_assumed"]


def test_the_unit_survives_files_and_copies(tmp_path, capsys):
    graph, path = in_nanoseconds(seconds_per_cost=1e-9), tmp_path / "graph.json"
    ro.write_graph(graph, path)
    assert json.loads(path.read_text())["version"] == 3  # an older release would page for free
    copies = ro.read_graph(path), ro.Graph.from_networkx(graph.to_networkx()), graph.with_order(graph.order)
    assert {copy.seconds_per_cost for copy in copies} == {1e-9}
    with pytest.raises(SystemExit):
        main(["info", str(path)])
    assert "1e-09 s" in capsys.readouterr().out
    ro.write_graph(ro.examples.vgg16(), path)
    assert ro.read_graph(path).seconds_per_cost == 1


def test_a_file_that_uses_the_name_for_something_else_still_opens(tmp_path):
    ro.write_graph(in_nanoseconds(extra={"seconds_per_cost": "see notes"}), path := tmp_path / "graph.json")
    graph = ro.read_graph(path)
    assert (graph.seconds_per_cost, graph.extra) == (None, {"seconds_per_cost": "see notes"})


@pytest.mark.parametrize("unit", [0, -1, "fast", float("nan")])
def test_a_bad_unit_is_refused(unit):
    with pytest.raises(ro.GraphError, match="seconds_per_cost"):
        in_nanoseconds(seconds_per_cost=unit)
    with pytest.raises(ro.OptionError, match="seconds_per_cost"):
        ro.read_graph("any.json", seconds_per_cost=unit)
