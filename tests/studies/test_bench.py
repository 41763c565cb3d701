import json
from dataclasses import replace

import pytest

import remat_opt as ro
from remat_opt.studies.bench import SUITE
from tests.support.checks import need_module
from tests.support.graphs import altered

PAGING = altered(ro.examples.chain(4), page_in_time=0.75, page_out_time=0.75)


@pytest.fixture(scope="module")
def table():
    return ro.bench(["example:chain:8", PAGING], [4, 3], time_limit=60)


def test_rows_have_the_size_the_lp_bound_and_the_times(table):
    rows = {(row.graph, row.budget, row.method): row for row in table}
    assert {method for graph, _, method in rows if graph == "chain:8"} == {
        "adaptive",
        "adaptive-rounding",
        "checkmate",
        "rounding",
    }
    assert [rows["graph", 3, method].cost for method in ("checkmate", "offload", "adaptive-offload")] == [
        15,
        13,
        13,
    ]
    full = rows["chain:8", 4, "checkmate"]
    assert (full.status, full.cost, full.gap, full.covers) == ("optimal", 26, 0, "staged, no paging")
    assert full.lp_bound == pytest.approx(
        ro.build_model("example:chain:8", 4, "checkmate").relax().lower_bound
    )
    assert full.variables == ro.build_model("example:chain:8", 4, "checkmate").pyomo.nvariables()
    assert all(row.lp_bound <= row.cost + 1e-6 and row.build_seconds > 0 < row.solve_seconds for row in table)


def test_standings_say_when_a_ratio_is_against_a_capped_run(table):
    first = replace(table[0], seconds=0.5)
    rows = [
        first,
        replace(first, method="slow", status="feasible", cost=1.5 * first.cost, seconds=4, timed_out=True),
    ]
    _, slow = ro.Benchmark([*rows, replace(first, method="large", status="refused")]).standings()
    assert (slow.settled, slow.cost_ratio, slow.time_ratio, slow.capped) == (
        0,
        pytest.approx(1.5),
        pytest.approx(8),
        1,
    )


def test_the_command_saves_resumes_and_draws(cli, tmp_path):
    need_module("matplotlib")
    arguments = ["bench", "example:chain:8", "example:chain:300", "--budgets", "100%,50%", "--time-limit", 0]
    arguments += ["--formulations", "adaptive,checkmate", "--output", tmp_path / "b.json"]
    status, out, _ = cli(*arguments, "--profile", tmp_path / "profile.svg")
    assert (status, out.count("refused"), "runs hit the time limit" in out) == (0, 2, False)
    assert "time limit" in out
    assert "checkmate/highs (2 cases)" in (tmp_path / "profile.svg").read_text()
    assert json.loads(cli(*arguments, "--json")[1])["rows"] == ro.read_sweep(tmp_path / "b.json").records()
    assert cli("plot", "profile", tmp_path / "b.json", "--output", tmp_path / "again.png")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graphs": []}, "no graphs"),
        ({"budgets": []}, "no budgets"),
        ({"formulations": []}, "no formulations"),
        ({"formulations": ["greedy"]}, "heuristic"),
        (
            {"graphs": "example:chain:300", "formulations": ["checkmate"]},
            "Nothing was measured.*limit is 400",
        ),
        ({"graphs": "example:chain:3", "formulations": ["offload"]}, "Nothing was measured.*page_in_time"),
    ],
)
def test_an_empty_run_is_an_error(options, message):
    with pytest.raises(ro.OptionError, match=message):
        ro.bench(**options)


@pytest.mark.parametrize("name", SUITE)
def test_the_suite_needs_planning_and_can_be_planned(name):
    result = ro.solve(f"example:{name}", "80%", gap=0.2, work_limit=5)
    assert result.overhead > 0


@pytest.mark.parametrize(
    ("graph", "parameters"),
    [(ro.examples.mobilenet, 4.2e6), (ro.examples.transformer_7b, 6.7e9), (ro.examples.edge_resnet, 11.2e6)],
)
def test_examples_have_the_published_number_of_parameters(graph, parameters):
    weights_and_gradients = (graph(1) if graph is ro.examples.mobilenet else graph()).fixed_ram
    assert weights_and_gradients / 8 == pytest.approx(parameters, rel=0.03)


def test_a_layered_graph_depends_on_its_seed_alone():
    assert ro.examples.layered(100, 1) == ro.examples.layered(100, 1) != ro.examples.layered(100)
