import json
from xml.etree import ElementTree

import numpy as np
import pytest

import remat_opt as ro
from tests.support.checks import need_module
from tests.support.graphs import altered

need_module("matplotlib")

CHAIN = altered(ro.examples.chain(4), page_in_time=0.75, page_out_time=0.75)
NASTY = '$\\frac{<b>&"[/red]\x1b[2J$'


@pytest.fixture(scope="module")
def plan():
    return ro.solve(CHAIN, 3, "adaptive-offload")


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
@pytest.mark.parametrize("kind", ["ram", "lifetimes", "matrices", "graph"])
def test_the_command_writes_each_format(cli, tmp_path, plan, kind, suffix, magic):
    ro.write_graph(CHAIN, tmp_path / "graph.json")
    plan.save(tmp_path / "plan.json")
    output = tmp_path / f"plot.{suffix}"
    assert cli("plot", kind, tmp_path / "graph.json", tmp_path / "plan.json", "--output", output)[0] == 0
    assert output.read_bytes().startswith(magic)


def test_the_ram_plot_shows_both_peaks_and_the_budget(plan):
    lines = {line.get_label(): max(line.get_ydata()) for line in ro.plot.ram(CHAIN, plan).axes[0].lines}
    assert lines == {"unplanned": 6, "planned": 3, "budget": 3}


def test_the_matrices_are_r_and_s():
    graph = ro.examples.chain(2)
    computed, kept = (axis.images[0].get_array() for axis in ro.plot.matrices(graph, ro.solve(graph, 3)).axes)
    assert np.argwhere(computed).tolist() == [[0, 0], [1, 1], [2, 2], [3, 3], [4, 0], [4, 4]]
    assert np.argwhere(kept).tolist() == [[1, 0], [2, 1], [3, 1], [3, 2], [4, 3]]


def test_the_tradeoff_shows_each_method_the_bound_and_the_knee(cli, tmp_path):
    table = tmp_path / "table.json"
    cli(
        "sweep", "example:chain:8", "--budgets", "4,6,10", "--methods", "adaptive,keep-all", "--output", table
    )
    lines = {
        line.get_label(): list(line.get_xdata())
        for line in ro.plot.tradeoff(ro.read_sweep(table)).axes[0].lines
    }
    assert lines == {
        "adaptive": [4, 6, 10],
        "keep-all": [10],
        "lower bound (given-order)": [4, 6, 10],
        "knee": [6],
    }
    assert cli("plot", "tradeoff", table, "--output", tmp_path / "plot.svg")[0] == 0


def test_names_stay_text(cli, tmp_path):
    graph = ro.Graph([ro.Node(NASTY, 1, 1), ro.Node("b", 1, 1)], [(NASTY, "b")], name=NASTY)
    plan = ro.solve(graph, 2)
    ro.plot.lifetimes(graph, plan, tmp_path / "plot.svg")
    assert ElementTree.parse(tmp_path / "plot.svg").find(".//{*}b") is None
    assert 'label="$\\\\frac{<b>&amp;\\"[/red]\\\\x1b[2J$' in ro.plot.dot(graph)
    assert "<b>" not in plan._repr_html_()
    ro.build_model(graph, 2, "checkmate").write(tmp_path / "model.lp")
    assert "frac" not in (tmp_path / "model.lp").read_text()
    ro.write_graph(graph, tmp_path / "graph.json")
    plan.save(tmp_path / "plan.json")
    out = cli("explain", tmp_path / "graph.json", tmp_path / "plan.json")[1]
    assert "[/red]\\x1b" in out


def test_explain(cli, tmp_path, plan):
    told = ro.explain(CHAIN, plan)
    assert sum(extra.cost for extra in told.recomputed + told.paged) == plan.cost - 9
    result = ro.solve("example:unet", "60%")
    result.save(tmp_path / "plan.json")
    told = json.loads(cli("explain", "example:unet", tmp_path / "plan.json", "--json")[1])
    sizes = [tensor["bytes"] for tensor in told["resident"]]
    assert (sizes, sum(sizes) + told["fixed_ram"]) == (sorted(sizes, reverse=True), result.peak_ram)


@pytest.mark.parametrize("rule", [{"channels": 1}, {"channels": 2}, {"overlap": True}, {}])
def test_the_lanes_hold_all_the_time_and_every_transfer(rule):
    graph = altered(ro.examples.chain(6), recomputable=False, page_in_time=2, page_out_time=3)
    plan = ro.solve(graph, 4, "adaptive-offload", work_limit=0.2, **rule)
    (axis,) = ro.plot.lanes(graph, plan).axes
    drawn = {
        bars.get_label(): sum(path.get_extents().width for path in bars.get_paths()) * graph.base_cost / 100
        for bars in axis.collections
    }
    pages = ro.simulate(graph, plan).page_outs.total()
    assert drawn["first run"] + drawn["stall"] == pytest.approx(plan.one_channel_time or plan.cost)
    assert (drawn["write"], drawn["read"]) == pytest.approx((3 * pages, 2 * pages))
    if plan.channels:
        planned = ro.plot.ram(graph, plan).axes[0].lines[1]
        assert planned.get_xdata()[-1] == pytest.approx(100 * plan.cost / graph.base_cost)


def test_a_large_graph_is_thinned_and_keeps_what_stands_out():
    count, ends = 6000, np.sort(np.random.default_rng(0).integers(100, 5900, (12_000, 2))).tolist()
    edges = [(0, count - 1), *{(u, v) for u, v in ends if u != v}]
    graph = ro.Graph([ro.Node(i, 1, 900 if i == 1234 else 1 + i % 7) for i in range(count)], edges)
    arcs, bars = (axis.collections[0].get_segments() for axis in ro.plot.graph(graph).axes)
    drawn = {(round(arc[-1, 0]), round(arc[0, 0])) for arc in arcs}
    assert {(0, count - 1)} < drawn <= set(edges)
    assert 2500 < len(arcs) <= 10_000
    assert len(bars) <= 2048
    assert max((height, x) for _, (x, height) in bars) == (900, 1234)
