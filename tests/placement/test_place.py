"""Addresses: sound, within the budget, and under the plan's own rules."""

import itertools
import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import remat_opt as ro
from remat_opt.constraints import Constraint, NeverRecompute, PhaseBudget
from remat_opt.placement import allocator
from remat_opt.placement.best_fit import best_fit
from remat_opt.placement.checking import require_sound
from remat_opt.placement.spans import Span
from tests.support import twin
from tests.support.arena import as_plan, assert_runs_in_arena, random_plan
from tests.support.checks import assert_sound
from tests.support.graphs import altered, random_case, random_graph, small
from tests.support.oracle import least_budget, optimum

SEEDS = st.integers(0, 10**6)
SPANS = st.lists(
    st.tuples(st.integers(0, 8), st.integers(1, 5), st.integers(1, 6)), min_size=1, max_size=9
).map(lambda rows: sorted(Span(start, 0, "tensor", start + length, size) for start, length, size in rows))


def collide(spans, offsets):
    cells = [
        cell
        for span, offset in zip(spans, offsets, strict=True)
        for cell in itertools.product(range(span.start, span.stop), range(offset, offset + span.size))
    ]
    return len(set(cells)) < len(cells)


def odd_chain(**attributes):
    """Each tensor takes 40 bytes, and 64 at that alignment. Three need 168, and four 232."""
    return altered(ro.examples.chain(4), cost_ram=40, **attributes)


@given(SEEDS, st.sampled_from([1, 4, 64]), st.sampled_from([0, 0.2]))
def test_any_schedule_runs_in_its_arena(seed, alignment, time_limit):
    graph = random_graph(seed, paging=True)
    plan = random_plan(graph, seed)
    placement = ro.place(graph, plan, alignment, time_limit=time_limit)
    assert_runs_in_arena(graph, placement)
    assert placement.plan is plan
    assert placement.size + graph.fixed_ram >= max(twin.replay(graph, plan.schedule).timeline)


@settings(max_examples=40)
@given(SEEDS, st.sampled_from([1, 64]))
def test_a_placement_fits_or_is_refused(seed, alignment):
    graph, budget = random_case(seed)
    plan = ro.solve(graph, budget)
    if plan.schedule is None:
        return
    try:
        placement = ro.place(graph, plan, alignment)
    except ro.NoPlanError:
        assert ro.place(graph, plan, alignment, budget=2**58).size + graph.fixed_ram > budget
    else:
        assert placement.size + graph.fixed_ram <= budget
        assert placement.replanned == (placement.plan.schedule != plan.schedule)
        assert_runs_in_arena(graph, placement)
        assert_sound(graph, placement.plan)


@given(SPANS, st.data())
def test_the_check_finds_exactly_the_overlaps(spans, data):
    offsets = [data.draw(st.integers(0, 20)) for _ in spans]
    if collide(spans, offsets):
        with pytest.raises(ro.SolverError, match="overlaps"):
            require_sound(spans, offsets, 1)
    else:
        require_sound(spans, offsets, 1)


@given(SPANS)
def test_the_one_pass_packing_is_sound_and_reuses_all_it_freed(spans):
    later = Span(99, 0, "tensor", 100, 1000)
    *offsets, last = best_fit([*spans, later])
    assert not collide(spans, offsets)
    assert last == 0


def test_a_wrong_answer_from_the_allocator_is_caught(monkeypatch):
    monkeypatch.setattr(allocator, "largest_first", lambda spans: [0] * len(spans))
    graph = small({"a": 1, "b": 1, "c": 2}, {"b": "a", "c": "b"})
    with pytest.raises(ro.SolverError, match="overlaps another"):
        ro.place(graph, ro.solve(graph, 3), 1)


def test_without_the_allocator_best_fit_packs_and_says_when_that_is_not_enough(monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, "omnimalloc", None)
    graph = small({"a": 1, "b": 1, "c": 2}, {"b": "a", "c": "b"})
    plan = ro.solve(graph, 3)
    assert_runs_in_arena(graph, ro.place(graph, plan, 1, budget=4))
    assert not recwarn
    with pytest.warns(UserWarning, match="pip install omnimalloc"), pytest.raises(ro.NoPlanError):
        ro.place(graph, plan, 1)


@pytest.mark.parametrize("name", ["vgg16", "mobilenet", "edge-vgg"])
def test_networks_pack_into_their_peak(name):
    graph = ro.examples.load(name)
    plan = ro.solve(graph, "80%", "greedy")
    placement = ro.place(graph, plan, 1)
    assert (placement.size + graph.fixed_ram, placement.replanned) == (plan.peak_ram, False)
    assert_runs_in_arena(graph, placement)


def test_a_rerun_has_room_for_a_second_copy_and_the_resident_one_stays():
    nodes = [ro.Node("a", 1, 8, workspace=2), ro.Node("mask", 0, 4, produced_by="a", output=True)]
    graph = ro.Graph(nodes, fixed_ram=100)
    placement = ro.place(graph, as_plan([("compute", "a"), ("free", "a"), ("compute", "a")], 118), 1)
    assert placement.size == 8 + 4 + 4 + 2
    held = [(step, tensor) for step, tensor, _ in placement.blocks]
    assert held == [(0, "a"), (0, "mask"), (0, None), (2, "a"), (2, None), (2, None)]
    assert_runs_in_arena(graph, placement)


def test_empty_tensors_take_no_room():
    graph = small({"a": 0, "b": 0}, {"b": "a"})
    placement = ro.place(graph, ro.solve(graph, 0))
    assert (placement.size, placement.blocks) == (0, ((0, "a", 0), (1, "b", 0)))


def test_sizes_too_large_for_the_allocator():
    graph = small({"a": 2**55 + 1, "b": 2**55, "c": 2**56}, {"b": "a", "c": "b"})
    again = [
        ("compute", "a"),
        ("compute", "b"),
        ("free", "a"),
        ("compute", "c"),
        ("free", "b"),
        ("free", "c"),
    ]
    assert_runs_in_arena(graph, ro.place(graph, as_plan(again * 100), 1))


def test_padding_over_the_budget_gets_the_best_plan_that_fits():
    graph = odd_chain()
    plan = ro.solve(graph, 240)
    placement = ro.place(graph, plan)
    assert (plan.cost, placement.replanned, placement.size) == (9, True, 232)
    new = placement.plan
    assert (new.cost, new.status, new.budget, new.lower_bound) == (11, "feasible", 240, 9)
    assert "Planned again" in str(placement)
    assert ro.simulate(graph, new).valid
    assert_runs_in_arena(graph, placement)


def test_padding_away_from_the_peak():
    """The peak cannot fall by one byte, and need not: it is the small tensors that overflow."""
    sizes = {"x": 1, "y": 1, "p": 1, "q": 1, "r": 1, "s": 1, "z": 1, "big": 256}
    graph = small(sizes, {"r": "pq", "s": "r", "z": "xy"})
    plan = ro.solve(graph, 256)
    assert ro.place(graph, plan, budget=1000).size == 257
    placement = ro.place(graph, plan)
    assert (placement.size, placement.plan.peak_ram, placement.replanned) == (256, 256, True)


def test_holes_over_the_budget_are_planned_away(monkeypatch):
    monkeypatch.setattr("remat_opt.placement.packing._MOST_PAIRS", 0)  # as for a very large plan
    graph = ro.examples.vgg16()
    plan = ro.solve(graph, "100%")
    placement = ro.place(graph, plan, 1)
    assert placement.replanned
    assert placement.plan.peak_ram < plan.peak_ram
    assert_runs_in_arena(graph, placement)


@pytest.mark.parametrize("replan", [False, True])
def test_the_search_goes_on_while_the_arena_is_over_the_budget(replan, monkeypatch):
    graph, search = ro.examples.vgg16(), allocator.search
    plan = ro.solve(graph, "100%", constraints=[ro.constraints.MaxReruns(0)])

    def late(spans, seconds, attempt):
        return search(spans, seconds) if attempt == 5 else (best_fit(spans), False)

    monkeypatch.setattr(allocator, "largest_first", best_fit)
    monkeypatch.setattr(allocator, "search", late)
    placement = ro.place(graph, plan, 1, replan=replan)
    assert (placement.replanned, placement.size + graph.fixed_ram) == (False, plan.budget)
    assert_runs_in_arena(graph, placement)


def test_with_no_plan_the_order_with_the_least_peak_is_placed():
    for seed in range(20):
        graph = random_graph(seed, operations=(5, 7))
        least = least_budget(
            graph, lambda x, g=graph: optimum(g, x, reorder=True, recompute=False) < math.inf
        )
        placement = ro.place(graph, alignment=1)
        assert (placement.plan.peak_ram, ro.simulate(graph, placement.plan).reruns) == (least, {}), seed
        assert_runs_in_arena(graph, placement)


def test_a_larger_budget_keeps_the_plan_and_voids_the_bound_of_a_new_one():
    graph = odd_chain()
    plan = ro.solve(graph, 240)
    assert ro.place(graph, plan, budget="1KiB").plan is plan
    new = ro.place(graph, plan, budget=300).plan
    assert (new.cost, new.budget, new.lower_bound, new.status) == (10, 300, None, "feasible")


def test_planning_again_keeps_the_constraints():
    graph = odd_chain()
    free = ro.place(graph, ro.solve(graph, 300))
    rules = [NeverRecompute(list(ro.simulate(graph, free.plan).reruns)), PhaseBudget("100%", 0, 1)]
    placement = ro.place(graph, ro.solve(graph, 300, constraints=rules))
    assert placement.replanned
    assert placement.plan.constraints == tuple(rules)
    assert ro.simulate(graph, placement.plan.schedule, 300, constraints=rules).valid


def test_planning_again_keeps_the_rules_and_the_ban_on_reruns():
    graph = odd_chain(cost_energy=1e-9)
    only_paging = ro.formulations.AdaptiveOffload(recompute=False)
    plan = ro.solve(graph, 200, only_paging, storage="nvme", objective="energy", max_slowdown=3)
    placement = ro.place(graph, plan)
    replay = ro.simulate(graph, placement.plan)
    assert placement.replanned
    assert placement.plan._rules == plan._rules
    assert (replay.valid, bool(replay.page_outs), bool(replay.reruns)) == (True, True, False)
    assert replay.cost == placement.plan.cost


def test_planning_again_pages_only_if_the_method_could():
    graph = odd_chain(page_in_time=0, page_out_time=0)
    assert ro.place(graph, ro.solve(graph, 240)).storage_size == 0
    assert ro.place(graph, ro.solve(graph, 240, "adaptive-offload")).storage_size > 0


@dataclass(frozen=True)
class RunsOnce(Constraint):
    node: int

    def judge(self, graph, replay):
        return "it is rerun" if replay.reruns[self.node] else None


def test_a_constraint_of_ones_own(tmp_path):
    graph = odd_chain()
    plan = ro.solve(graph, 300, "search", constraints=[RunsOnce(0)], work_limit=0.05)
    new = ro.place(graph, plan, time_limit=2).plan
    assert new.cost > plan.cost
    assert list(new.schedule).count(("compute", 0)) == 1

    plan.save(tmp_path / "plan.json")
    saved = ro.read_plan(tmp_path / "plan.json")
    assert ro.place(graph, saved, 8).size == 240
    with pytest.raises(ro.NoPlanError, match="your own RunsOnce"):
        ro.place(graph, saved)


@pytest.mark.parametrize("constraints", [[], [NeverRecompute([1])]])
def test_changes_to_the_model_are_not_dropped(constraints):
    import pyomo.core as pyo

    model = ro.build_model(odd_chain(), 200, "checkmate", constraints=constraints)
    model.pyomo.mine = pyo.Constraint(expr=sum(model.pyomo.R.values()) <= 30)
    with pytest.raises(ro.NoPlanError, match="your changes to the model"):
        ro.place(odd_chain(), model.solve())


@pytest.mark.parametrize(
    ("budget", "options", "words"),
    [
        (160, {}, "takes 168 B: 8 B over the budget of 160 B. Planning again found none"),
        (240, {"replan": False}, "allow planning again"),
        (240, {"time_limit": 0}, "allow more time"),
        (240, {"budget": 0}, "Raise the budget"),
    ],
)
def test_nothing_over_the_budget_is_returned(budget, options, words):
    with pytest.raises(ro.NoPlanError, match=words):
        ro.place(odd_chain(), ro.solve(odd_chain(), budget), **options)


@pytest.mark.parametrize("alignment", [0, -8, 48, 8.0, True, "64", 2**31])
def test_a_bad_alignment(alignment):
    with pytest.raises(ro.OptionError, match="power of two"):
        ro.place(odd_chain(), ro.solve(odd_chain(), 240), alignment)


def test_bad_plans():
    graph = odd_chain()
    plan = ro.solve(graph, 240)
    for bad, words in [
        ("plan.json", "read_plan"),
        (ro.solve(graph, 1), "status is infeasible"),
        (ro.solve("example:chain:4", 4), "another graph"),
        (replace(plan, schedule=plan.schedule[1:]), "not valid"),
        (replace(plan, budget=239), "over the budget"),
    ]:
        with pytest.raises(ro.PlanError, match=words):
            ro.place(graph, bad)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ro.write_graph(odd_chain(), "graph.json")
    ro.solve(odd_chain(), 240).save("plan.json")
    return lambda: {path.name: path.read_bytes() for path in tmp_path.iterdir()}


def test_the_command(cli, files):
    outputs = ["--output", "arena.h", "--output", "arena.json", "--plan-output", "placed.json"]
    status, out, _ = cli("place", "graph.json", "plan.json", *outputs, "--prefix", "net")
    assert (status, "Planned again" in out) == (0, True)
    record = json.loads(files()["arena.json"])
    assert (record["format"], record["version"], record["size"]) == ("remat-opt-placement", 1, 232)
    assert [[step["action"], step["node"]] for step in record["steps"]] == json.loads(files()["placed.json"])[
        "steps"
    ]
    assert b"#define NET_ARENA_SIZE 232u" in files()["arena.h"]
    assert cli("check", "graph.json", "placed.json")[0] == 0
    assert json.loads(cli("place", "graph.json", "placed.json", "--json")[1]) == record | {"replanned": False}


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--output arena.c", 2, "End it in .json"),
        ("--output ./plan.json", 2, "also an input"),
        ("--output link.json", 2, "also an input"),
        ("--plan-output plan.json", 2, "also an input"),
        ("--output a.json --plan-output ./a.json", 2, "also another output"),
        ("--output absent/a.h", 2, "Cannot write"),
        ("--output a.h --prefix 9lives", 2, "cannot start a C name"),
        ("--output a.h --time-limit -1", 2, "time_limit"),
        ("--output a.h", 1, "over the budget"),
    ],
)
def test_a_refused_command_writes_nothing(cli, files, arguments, status, words):
    os.link("graph.json", "link.json")
    before = files()
    # No arena fits, so an exit status of 2 shows that the refusal came before the work.
    outcome = cli("place", "graph.json", "plan.json", "--no-replan", *arguments.split())
    assert (outcome[0], words in outcome[2]) == (status, True)
    assert files() == before


def test_only_placing_loads_the_allocator_and_it_exits_quietly(tmp_path):
    code = """
import sys, remat_opt as ro
from remat_opt.cli import main
ro.solve("example:vgg16", "90%").save("plan.json")
assert "omnimalloc" not in sys.modules
sys.argv[1:] = ["place", "example:vgg16", "plan.json"]
try:
    main()
finally:
    assert "omnimalloc" in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
