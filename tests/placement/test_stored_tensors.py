"""What reads a graph or a plan with stored tensors: files, placement, explanations, plots and studies."""

import json
import shutil
import subprocess

import networkx as nx
import numpy as np
import pytest

import remat_opt as ro
from tests.support.checks import need, need_module
from tests.support.stored import Rules, optimum, stored_case, training_step

STEP = training_step()
TABLE = """id,cost,size,inputs,Stored,Updates,page_in_time,page_out_time
w,,10,,yes,,4,
y,1,2,w,,,4,5
grad,1,8,y,no,,4,5
new,1,10,grad,,w,4,5
"""


@pytest.fixture(scope="module")
def planned():
    graph = ro.examples.transformer(2, 1, adam=True)
    plan = ro.solve(graph, "50%", storage="pcie", channels=2, work_limit=0.05, seed=0)
    assert plan.resident
    assert plan.bytes_written
    return graph, plan


def test_graph_files_keep_stored_tensors(tmp_path):
    graph, _ = stored_case(0)
    assert any(node.updates for node in graph.nodes)
    ro.write_graph(graph, tmp_path / "graph.json")
    nx.write_graphml(graph.to_networkx(), tmp_path / "graph.graphml")
    copies = [ro.read_graph(tmp_path / name) for name in ("graph.json", "graph.graphml")]
    for copy in (*copies, ro.Graph.from_networkx(graph.to_networkx())):
        assert (copy, copy.fingerprint) == (graph, graph.fingerprint)
    assert json.loads((tmp_path / "graph.json").read_text())["version"] == 3


@pytest.mark.parametrize("ids", [{}, {"w": "7", "y": "1", "grad": "2", "new": "3"}])
def test_a_table_names_them_in_columns(tmp_path, ids):
    header, *rows = (line.split(",") for line in TABLE.splitlines())
    rows = [[ids.get(cell, cell) for cell in row] for row in rows]
    (tmp_path / "step.csv").write_text("\n".join(map(",".join, [header, *rows])))
    graph = ro.read_graph(tmp_path / "step.csv")
    assert (graph.stored, graph.nodes[-1].updates) == ((7,), 7) if ids else graph == STEP


def test_an_older_file_keeps_its_extras_of_those_names(tmp_path):
    node = {"id": "a", "cost_cpu": 1, "cost_ram": 8, "stored": True, "updates": 3}
    head = {"format": "remat-opt-graph", "directed": True, "graph": {}, "nodes": [node], "edges": []}
    for more in ({"version": 2, "extra_attributes": ["stored", "updates"]}, {"version": 1}):
        (tmp_path / "old.json").write_text(json.dumps(head | more) + "\n")
        graph = ro.read_graph(tmp_path / "old.json")
        assert (graph.stored, graph.node("a").extra) == ((), {"extra_stored": True, "extra_updates": 3})


def test_a_plan_for_the_same_nodes_unstored_is_refused():
    def graph(stored):
        return ro.Graph([ro.Node("w", 0, 1, stored=stored), ro.Node("y", 1, 1)], [("w", "y")])

    with pytest.raises(ro.PlanError, match="another graph"):
        ro.simulate(graph(True), ro.solve(graph(False), 2))


def test_a_plan_file_keeps_the_resident_set_and_the_traffic(planned, tmp_path):
    graph, plan = planned
    plan.save(tmp_path / "plan.json")
    saved = ro.read_plan(tmp_path / "plan.json")
    moved = {
        way: sum(graph.node(node).cost_ram for action, node in plan.schedule if action == way)
        for way in ("page_in", "page_out")
    }
    for copy in (plan, saved, ro.simulate(graph, saved)):
        assert (copy.resident, copy.bytes_read, copy.bytes_written) == (plan.resident, *moved.values())


def run_in_arena(graph, record, steps=3):
    """Byte by byte, for several steps. A byte holds its tensor and the number of updates that it has had."""
    rules, arena, storage = Rules(graph), [None] * record["size"], [None] * record["storage_size"]
    home = {tensor: tensor for tensor in rules.stored}
    for node in graph.nodes:
        home[node.id] = home.get(node.updates, node.id)
    updates = dict.fromkeys(home, 0)

    def place(tensor, offset):
        return slice(offset, offset + rules.size([tensor]))

    def content(tensor):
        return [(home[tensor], updates[home[tensor]])] * rules.size([tensor])

    for entry in record["stored"]:
        storage[place(entry["tensor"], entry["storage_offset"])] = content(entry["tensor"])
        if entry["offset"] is not None:
            arena[place(entry["tensor"], entry["offset"])] = content(entry["tensor"])
    for step in record["steps"] * steps:
        name, action = step["node"], step["action"]
        if action == "compute":
            inputs = dict(map(tuple, step["inputs"]))
            assert inputs.keys() == rules.reads[name]
            if step["workspace"] is not None:
                scratch = rules.nodes[name].workspace
                arena[step["workspace"] : step["workspace"] + scratch] = [None] * scratch
            assert all(arena[place(*operand)] == content(operand[0]) for operand in inputs.items())
            for tensor, offset in step["results"]:
                if (old := rules.nodes[tensor].updates) is not None:
                    assert offset == inputs.pop(old)
                    updates[home[tensor]] += 1
                arena[place(tensor, offset)] = content(tensor)
            assert all(arena[place(*operand)] == content(operand[0]) for operand in inputs.items())
        elif action == "page_in":
            arena[place(name, step["offset"])] = storage[place(name, step["storage_offset"])]
        elif action == "page_out":
            storage[place(name, step["storage_offset"])] = arena[place(name, step["offset"])]
        else:
            arena[place(name, step["offset"])] = [None] * rules.size([name])
    assert (len(arena), len(storage)) == (record["size"], record["storage_size"])


def test_a_placed_step_can_be_repeated_in_its_arena():
    leaves_and_returns = 0
    for seed in range(30):
        graph, budget = stored_case(seed, (6, 9), 4, most_tensors=30)
        plan = ro.solve(graph, budget, "search", channels=2, work_limit=0.002, seed=0)
        if plan.schedule is not None:
            placement = ro.place(graph, plan, 1 + seed % 2, budget=10 * budget)
            run_in_arena(graph, placement.to_dict())
            assert [x.tensor for x in placement.stored if x.offset is not None] == list(plan.resident)
            leaves_and_returns += any(("page_in", tensor) in plan.schedule for tensor in plan.resident)
    assert leaves_and_returns >= 3


def test_a_whole_step_is_placed_within_its_budget(planned):
    graph, plan = planned
    placement = ro.place(graph, ro.solve(graph, plan.budget, storage="pcie", gap=0.02), time_limit=4)
    assert placement.size + graph.fixed_ram <= plan.budget
    assert placement.storage_size >= graph.stored_bytes
    assert (placement.to_dict()["version"], ro.simulate(graph, placement.plan).valid) == (2, True)


def test_the_header_says_where_they_start(planned, tmp_path):
    need(shutil.which("cc"), "cc")
    graph, plan = planned
    placement = ro.place(graph, plan, budget="200%")
    placement.save(tmp_path / "plan.h")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "plan.h"\nint main(void) { unsigned i;\n'
        "for (i = 0; i < REMAT_STORED_COUNT; i++) { const remat_home *x = &remat_stored[i];\n"
        'printf("%s %lu %ld\\n", remat_names[x->tensor], (unsigned long)x->storage_offset, '
        "x->is_resident ? (long)x->offset : -1L); } return 0; }\n"
    )
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run(["./main"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [
        f"{tensor} {at} {-1 if offset is None else offset}" for tensor, at, offset in placement.stored
    ]


def test_an_explanation_accounts_for_every_transfer(planned):
    graph, _ = planned
    plan = ro.solve(graph, "50%", storage="pcie", gap=0.02)
    told = ro.explain(graph, plan)
    assert sum(extra.cost for extra in told.paged) == pytest.approx(plan.paging_cost)
    assert sum(x.times * graph.node(x.node).cost_ram for x in told.paged) == plan.bytes_read
    assert told.workspace == 0


def test_the_matrices_start_and_end_with_the_resident_set(planned):
    graph, plan = planned
    found, stored, rules = ro.matrices(graph, plan), len(graph.stored), Rules(graph)
    assert [graph.stored[tensor] for tensor in np.flatnonzero(found.S[stored - 1])] == list(plan.resident)
    assert all(found.S[-1, graph.tensor_index(rules.last(tensor))] for tensor in plan.resident)
    assert np.diag(found.R).tolist() == [0] * stored + [1] * (len(graph.order) - stored)
    assert found.Min.sum(axis=0) @ [node.cost_ram for node in graph.nodes] == plan.bytes_read


def test_plots_show_the_true_peak_and_what_is_there_from_the_start(planned):
    need_module("matplotlib")
    graph, plan = planned
    blocking = ro.solve(graph, "50%", storage="pcie", gap=0.02)
    for shown in (plan, blocking):
        unplanned, drawn = (max(line.get_ydata()) for line in ro.plot.ram(graph, shown).axes[0].lines[:2])
        assert drawn / unplanned == pytest.approx(shown.peak_ram / graph.base_peak)
    labels = [text.get_text() for text in ro.plot.lifetimes(graph, plan).legends[0].texts]
    assert "resident from the start" in labels
    labels = [text.get_text() for text in ro.plot.lanes(graph, plan).legends[0].texts]
    assert {"read", "write"} <= set(labels)
    computed, kept = (axis.images[0].get_array() for axis in ro.plot.matrices(graph, blocking).axes)
    found = ro.matrices(graph, blocking)
    assert (computed > 0).sum() == (found.R > 0).sum()
    assert (kept[0] == found.S[0]).all()


@pytest.mark.parametrize("seed", range(4))
def test_the_least_memory_is_that_of_exhaustive_search(seed):
    graph, _ = stored_case(seed, most_tensors=7)
    for method, paging in (("adaptive", False), ("adaptive-offload", True)):
        least = ro.min_memory(graph, method=method)
        assert least.status == "optimal"
        assert optimum(graph, least.peak_ram, paging=paging) == least.plan.cost
        assert optimum(graph, least.peak_ram - 1, paging=paging) == np.inf


def test_a_sweep_finds_each_budgets_optimum():
    graph, _ = stored_case(3, most_tensors=7)
    budgets = list(range(graph.base_peak - 4, graph.base_peak + 1))
    table = ro.sweep(graph, budgets, ["adaptive-offload"], workers=1)
    costs = {row["budget"]: row["cost"] for row in table.to_dict()["rows"]}
    assert {budget: np.inf if cost is None else cost for budget, cost in costs.items()} == {
        budget: optimum(graph, budget) for budget in budgets
    }


def test_the_largest_batch_is_refused():
    with pytest.raises(ro.GraphError, match="Build it at each batch size"):
        ro.max_batch(STEP, 100)


def test_the_commands_show_them(cli, tmp_path):
    example, plan = "example:transformer-adam:2", tmp_path / "plan.json"
    described = json.loads(cli("info", example, "--json")[1])
    graph = ro.examples.transformer(2, adam=True)
    assert (described["stored"], described["stored_bytes"]) == (len(graph.stored), graph.stored_bytes)
    assert described["operations"] == len(graph.order) - len(graph.stored)
    options = "--budget", "70%", "--storage", "pcie", "--gap", 0.02, "--output", plan
    status, printed, _ = cli("solve", example, *options)
    assert status == 0
    assert "of the stored tensors, between steps" in printed
    assert cli("check", example, plan)[0] == 0
