"""Tensors whose home is the storage: the graph, the simulator, and every method against exhaustive search."""

import dataclasses
import math

import pytest

import remat_opt as ro
from remat_opt.constraints import Keep, Linear, MaxReruns, NeverPage, NeverRecompute, PhaseBudget
from remat_opt.formulations.merged import fine_grained
from remat_opt.methods.assistance import NO_ASSISTANCE
from remat_opt.methods.milp import Milp
from remat_opt.methods.search import SearchAlone
from remat_opt.methods.table import METHODS, method_for
from tests.support.stored import assert_true, optimum, stored_case, training_step

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

MODEL_ALONE = Milp(ro.formulations.AdaptiveOffload(), assistance=NO_ASSISTANCE)
STEP = training_step()
CARD = ro.Storage(read_bandwidth=100, write_bandwidth=1)
RESIDENT = [("compute", "y"), ("compute", "grad"), ("free", "y"), ("compute", "new")]
PAGED = [("page_in", "w"), *RESIDENT, ("page_out", "new"), ("free", "new")]


def changed(name, **attributes):
    return [dataclasses.replace(x, **attributes) if x.id == name else x for x in STEP.nodes]


def test_an_update_takes_no_new_bytes_and_a_resident_weight_moves_none():
    replay = ro.simulate(STEP, RESIDENT)
    assert replay.valid
    assert replay.timeline.tolist() == [12, 20, 18, 18]
    assert (STEP.stored, STEP.stored_bytes, STEP.base_peak) == (("w",), 10, 20)
    assert (replay.cost, replay.resident, replay.bytes_read, replay.bytes_written) == (3, ("w",), 0, 0)
    assert (replay.resident_at(0), replay.resident_at(3)) == (("w", "y"), ("grad", "new"))


def test_a_weight_that_starts_on_storage_is_read_and_written_back():
    replay = ro.simulate(STEP, PAGED)
    assert replay.valid
    assert (replay.cost, replay.resident, replay.bytes_read, replay.bytes_written) == (3 + 4 + 5, (), 10, 10)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([("compute", "w")], "no operation makes it"),
        ([("page_out", "w")], "on storage already"),
        ([*RESIDENT, ("page_in", "w")], "'w' has been updated in place"),
        ([*RESIDENT, ("compute", "y")], "'w' has been updated in place"),
        ([*RESIDENT, ("free", "new")], "'new', must end resident"),
        ([*RESIDENT, ("page_out", "new"), ("free", "new")], "'new', must end resident"),
        ([("page_in", "w"), *RESIDENT], "'new', must be paged out"),
        ([("free", "w"), ("page_in", "w"), *RESIDENT], "'new', must be paged out"),
    ],
)
def test_a_step_that_cannot_run_or_repeat_is_invalid(steps, words):
    replay = ro.simulate(STEP, steps)
    assert not replay.valid
    assert words in replay.message


def test_an_update_waits_until_the_version_before_it_is_written():
    graph = ro.Graph([*STEP.nodes, ro.Node("newer", 1, 10, updates="new", page_out_time=0)], STEP.edges)
    steps = [*RESIDENT, ("page_out", "new"), ("compute", "newer")]
    graph = ro.Graph([dataclasses.replace(x, page_in_time=4) for x in graph.nodes], graph.edges)
    assert ro.simulate(graph, steps, channels=2).cost == 3 + 5 + 1


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: changed("w", cost_cpu=1), "no cost or workspace"),
        (lambda: changed("w", output=True), "use Keep"),
        (lambda: changed("new", stored=True, cost_cpu=0), "only the first version"),
        (lambda: changed("new", cost_ram=9), "same cost_ram"),
        (lambda: changed("new", updates="y"), "'y', which is not stored"),
        (lambda: changed("new", updates="v"), "'v', which is not a node"),
        (lambda: changed("grad", updates="w", cost_ram=10), "Both 'grad' and 'new' update 'w'"),
        (lambda: changed("y", stored=True, cost_cpu=0), "has the input 'w'"),
        (lambda: [*STEP.nodes, ro.Node("idle", 0, 1, stored=True)], "No operation reads"),
        (lambda: [*STEP.nodes, ro.Node("part", 0, 1, produced_by="w")], "is no operation"),
    ],
)
def test_a_graph_that_misuses_them_is_refused(build, words):
    with pytest.raises(ro.GraphError, match=words):
        ro.Graph(build(), STEP.edges)


def test_an_old_version_cannot_be_read_after_its_update():
    nodes, edges = [*STEP.nodes, ro.Node("late", 1, 1)], [*STEP.edges, ("w", "late")]
    with pytest.raises(ro.GraphError, match="'late' reads 'w' after 'new' has updated it"):
        ro.Graph(nodes, edges)
    assert ro.Graph(nodes, edges, order=["y", "late", "grad", "new"]).order[:3] == ("w", "y", "late")


@pytest.mark.parametrize("seed", range(24))
def test_paging_methods_agree_with_exhaustive_search(seed):
    graph, budget = stored_case(seed)
    truth = optimum(graph, budget)
    for method in ("adaptive-offload", MODEL_ALONE):
        result = ro.solve(graph, budget, method)
        assert assert_true(graph, result, truth)
        assert result.status in ("optimal", "infeasible")
    assert_true(graph, ro.solve(graph, budget, SearchAlone(paging=True), work_limit=0.002), truth)
    if seed % 2:
        full = ro.formulations.Offload(bare=seed % 4 == 1)
        assert assert_true(graph, ro.solve(graph, budget, full), optimum(graph, budget, staged=True))


@pytest.mark.parametrize("seed", range(24, 36))
def test_the_lps_that_large_graphs_start_with_keep_their_bounds_true(seed, monkeypatch):
    monkeypatch.setattr(fine_grained, "FINE_GRAINED_FROM", 1)
    graph, budget = stored_case(seed)
    model = ro.build_model(graph, budget, "adaptive-offload")
    truth = optimum(graph, budget)
    assert assert_true(graph, model.solve(), truth)
    assert all(x.is_binary() for x in model.pyomo.S.values())
    assert_true(graph, ro.solve(graph, budget, MODEL_ALONE), truth)


@pytest.mark.parametrize("seed", range(12))
def test_claims_on_channels_agree_with_exhaustive_search(seed):
    (graph, budget), channels = stored_case(seed, (3, 4), 2, most_tensors=6), 1 + seed % 2
    for method, staged in (("adaptive-offload", False), ("offload", True)):
        result = ro.solve(graph, budget, method, channels=channels, work_limit=0.1)
        truth = optimum(graph, budget, channels=channels, staged=staged)
        assert_true(graph, result, truth)
        assert (result.schedule is None) == (truth == math.inf)


@pytest.mark.parametrize("seed", range(8))
def test_methods_that_cannot_page_hold_every_stored_tensor(seed):
    graph, _ = stored_case(seed, (5, 7), 2, most_tensors=12)
    budget = graph.base_peak - 1 - seed % 2
    for name in (name for name in METHODS if not (method_for(name).pages or method_for(name).reorders)):
        result = ro.solve(graph, budget, name, work_limit=0.002 if name == "search" else None)
        if name in ("adaptive", "checkmate", "rounding") or result.schedule is not None:
            truth = optimum(graph, budget, paging=False, staged=result.bound_class == "staged")
            assert assert_true(graph, result, truth) or name not in ("adaptive", "checkmate")
        assert result.schedule is None or (result.resident, result.bytes_read) == (graph.stored, 0)
        assert result.fingerprint == graph.fingerprint


@pytest.mark.parametrize("seed", range(8))
def test_keep_and_never_page_hold_all_the_versions(seed):
    graph, budget = stored_case(seed)
    pinned = frozenset(node.id for node in graph.nodes if node.id.startswith("w0"))
    for method, constraint in (("adaptive-offload", Keep("w0")), ("offload", NeverPage("w0"))):
        truth = optimum(graph, budget, pinned=pinned, staged=method == "offload")
        assert assert_true(graph, ro.solve(graph, budget, method, constraints=[constraint]), truth)


def test_constraints_on_operations_pass_over_stored_tensors():
    graph = ro.examples.transformer(2, 1, adam=True)
    rules = [MaxReruns(0), PhaseBudget("45%", "*", "add_9")]
    result = ro.solve(graph, "60%", storage="pcie", constraints=rules, gap=0.01)
    replay = ro.simulate(graph, result)
    until = list(result.schedule).index(("compute", "add_9"))
    first = list(result.schedule).index(("compute", "embedding_0"))
    assert not replay.reruns
    assert replay.timeline[first : until + 1].max() <= graph.budget_bytes("45%") < result.peak_ram
    with pytest.raises(ro.OptionError, match="only stored tensors"):
        ro.solve(STEP, 20, constraints=[NeverRecompute("w")])


@pytest.mark.parametrize("rules", [{}, {"channels": 2}, {"overlap": True}])
def test_with_room_for_everything_nothing_is_moved(rules):
    graph = ro.examples.transformer(2, adam=True)
    result = ro.solve(graph, "100%", storage="nvme", **rules)
    assert (result.status, result.overhead, result.resident) == ("optimal", 0, graph.stored)
    assert (result.bytes_read, result.bytes_written) == (0, 0)


def frozen_layers(count):
    nodes = [ro.Node(f"w{layer}", 0, 100, stored=True) for layer in range(count)]
    nodes += [ro.Node(layer, 1, 0) for layer in range(count)]
    return ro.Graph(nodes, [(f"w{layer}", layer) for layer in range(count)], seconds_per_cost=1)


@pytest.mark.parametrize("method", ["adaptive-offload", "offload"])
def test_with_room_for_one_weight_no_read_is_hidden(method):
    result = ro.solve(frozen_layers(4), 100, method, storage=CARD, channels=2, work_limit=0.2)
    assert result.lower_bound <= result.cost == 4 + 4


@pytest.mark.parametrize(("count", "room"), [(8, 1), (8, 2), (8, 5), (8, 8), (40, 10)])
def test_frozen_layers_are_never_written_and_as_few_are_read_as_can_be(count, room):
    """The weights are read in a cycle. All but one of the places can hold the same weight in every step."""
    result = ro.solve(frozen_layers(count), 100 * room, storage=CARD)
    reads = 0 if room == count else count - (room - 1)
    assert (result.status, result.cost) == ("optimal", count + reads)
    assert (result.bytes_read, result.bytes_written) == (100 * reads, 0)


def test_a_cap_on_page_outs_leaves_frozen_weights_free_to_go():
    result = ro.solve(
        frozen_layers(4), 100, storage=CARD, constraints=[Linear(page_outs={"*": 1}, at_most=0)]
    )
    assert (result.status, result.cost) == ("optimal", 4 + 4)


def test_a_plan_is_a_warm_start_and_the_lp_bounds_it():
    graph, budget = stored_case(0)
    plan = ro.solve(graph, budget, "adaptive-offload")
    assert plan.bytes_read
    for name in ("adaptive-offload", "offload"):
        model = ro.build_model(graph, budget, name)
        assert model.solve(warm_start=plan.schedule, time_limit=0).cost == plan.cost
        assert graph.base_cost < model.relax().lower_bound <= plan.cost + 1e-9
    assert ro.build_model(graph, graph.base_peak).graph is graph


def test_without_a_storage_the_remedy_is_named():
    result = ro.solve(ro.examples.transformer_7b(adam=True), "10%")
    assert (result.status, result.covers.paging) == ("infeasible", False)
    assert "is stored" in result.message
    assert "page to a storage" in result.message
    assert "reorder" not in result.message  # which would be refused


def test_the_homes_count_against_the_capacity_once():
    graph = ro.examples.transformer(2, 1, adam=True)
    exact = ro.Storage.preset("pcie", capacity=graph.stored_bytes)
    result = ro.solve(graph, "70%", storage=exact, gap=0.01)
    assert result.bytes_written > 0
    assert all(graph.node(x).updates for x in ro.simulate(graph, result).page_outs)
    with pytest.raises(ro.OptionError, match="1 B more than the storage holds"):
        ro.solve(graph, "70%", storage=dataclasses.replace(exact, capacity=graph.stored_bytes - 1))


def test_the_least_energy_counts_the_reads_and_the_write_back():
    prices = {"page_in_energy": 7, "page_out_energy": 100}
    nodes = [dataclasses.replace(x, **prices, cost_energy=None if x.stored else 1) for x in STEP.nodes]
    nodes.append(ro.Node("after", 1, 20, cost_energy=1, page_in_time=1, page_out_time=1, **prices))
    result = ro.solve(ro.Graph(nodes, STEP.edges), 20, "adaptive-offload", objective="energy")
    assert (result.status, result.cost) == ("optimal", 4 + 7 + 100)


def test_the_example_has_the_sizes_of_adam():
    plain, whole = ro.examples.transformer(3), ro.examples.transformer(3, adam=True)
    weights = (plain.fixed_ram - whole.fixed_ram) // 2  # the plain one holds them and their gradients
    assert whole.stored_bytes == 3 * weights
    assert {node.updates for node in whole.nodes} == {None, *whole.stored}
    assert whole == ro.examples.load("transformer-adam:3")


@pytest.mark.parametrize(
    "call",
    [
        lambda: ro.solve(STEP, 20, reorder=True),
        lambda: ro.solve(STEP, 20, order="list"),
        lambda: ro.solve(STEP, 20, "list-order"),
        lambda: ro.build_model(STEP, 20, reorder=True),
        lambda: ro.min_memory(STEP, reorder=True),
    ],
)
def test_reordering_is_refused(call):
    with pytest.raises(ro.OptionError, match="given order only"):
        call()
