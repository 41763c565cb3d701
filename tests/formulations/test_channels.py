"""Transfers that queue on channels: their time, the bounds on it, and the plans that hide it."""

import random

import pytest

import remat_opt as ro
from remat_opt.constraints import Keep, MaxReruns, NeverPage, PhaseBudget
from remat_opt.solvers import holds
from tests.support import twin
from tests.support.channels import assert_claims_hold, optimum, small_case, time_of
from tests.support.graphs import altered, random_case
from tests.support.twin import Plain

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

QUICK = {"work_limit": 0.4, "seed": 0}


def three_tensors():
    nodes = [ro.Node(name, 10, 1, page_out_time=4, page_in_time=3) for name in "abc"]
    return ro.Graph(nodes, [("a", "c")])


def steps(text):
    actions = {"+": "compute", "-": "free", ">": "page_out", "<": "page_in"}
    return [(actions[word[0]], word[1:]) for word in text.split()]


@pytest.mark.parametrize(
    ("text", "one", "two"),
    [
        ("+a +b +c", 30, 30),
        ("+a >a -a +b <a +c", 37, 37),  # nothing is hidden
        ("+a >a +b -a <a +c", 33, 33),  # the write is
        ("+a >a -a <a +b +c", 34, 34),  # the read is
        ("+a >a +b -a >b <a +c", 37, 33),  # the read queues behind a write, or does not
        ("+a +b +c >c", 34, 34),  # the last transfer counts
        ("+a >a -a <a -a <a +b +c", 37, 37),  # a free waits for a read too
    ],
)
def test_times_worked_out_by_hand(text, one, two):
    for channels, time in ((1, one), (2, two)):
        replay = ro.simulate(three_tensors(), steps(text), channels=channels)
        assert (replay.cost, replay.time, replay.timing) == (time, time, (30, 0, time - 30))


def random_walk(graph, rng):
    plain, resident, stored, done = Plain(graph), set(), set(), set()
    for _ in range(60):
        options = [("page_out", t) for t in sorted(resident)] + [
            ("page_in", t) for t in sorted(stored - resident)
        ]
        options += [("free", t) for t in sorted(resident & stored)] * 2
        for op in plain.order:
            may_run = plain.nodes[op].recomputable if op in done else plain.may_start(op, done, False)
            options += (
                [("compute", op)] * 3 * (may_run and plain.reads[op] <= resident and op not in resident)
            )
        action, name = rng.choice(options)
        yield action, name
        done |= {name} if action == "compute" else set()
        stored |= {name} if action == "page_out" else set()
        resident = resident - {name} if action == "free" else resident | {name}
        resident |= plain.makes[name] if action == "compute" else set()


@pytest.mark.parametrize("channels", [1, 2])
def test_the_simulator_times_any_steps_as_its_twin_does(channels):
    for seed in range(150):
        graph, _ = random_case(seed, paging=True)
        walk = list(random_walk(graph, random.Random(seed)))
        replay = ro.simulate(graph, walk, channels=channels)
        assert len(replay.timeline) == len(walk)
        assert replay.time == pytest.approx(time_of(graph, walk, channels), rel=1e-9)
        assert replay.time <= ro.simulate(graph, walk).time * (1 + 1e-9)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("method", ["adaptive-offload", "offload", "search"])
def test_no_claim_contradicts_exhaustive_search(method, channels):
    reached = 0
    for seed in range(20):
        graph, budget = small_case(seed)
        result = ro.solve(graph, budget, method, channels=channels, **QUICK)
        assert twin.replay(graph, result.schedule, budget).bad_step is None
        truth = optimum(graph, budget, channels, staged=method == "offload")
        reached += assert_claims_hold(graph, result, truth)
    assert reached >= 16


def test_nor_in_any_order():
    for seed in range(10):
        graph, budget = small_case(seed)
        result = ro.solve(graph, budget, channels=1, reorder=True, **QUICK)
        assert_claims_hold(graph, result, optimum(graph, budget, 1, reorder=True))


@pytest.mark.parametrize("method", ["adaptive-offload", "offload"])
def test_nor_for_energy_under_a_deadline(method):
    statuses = set()
    for seed in range(30):
        (graph, budget), channels = small_case(seed), 1 + seed % 2
        deadline = graph.base_cost + seed % 5
        rules = {"objective": "energy", "max_slowdown": deadline / graph.base_cost, "channels": channels}
        result = ro.solve(graph, budget, method, **rules, **QUICK)
        truth = optimum(graph, budget, channels, staged=method == "offload", deadline=deadline)
        assert_claims_hold(graph, result, truth)
        assert result.schedule is None or sum(result.timing) <= deadline
        statuses.add(result.status)
    assert {"optimal", "infeasible" if method == "adaptive-offload" else "no_solution"} <= statuses


def test_wild_sizes_and_times_give_valid_plans_and_no_false_bound():
    for seed in range(25):
        graph, budget = random_case(seed, paging=True)
        blocking = ro.solve(graph, budget, "adaptive-offload")
        result = ro.solve(graph, budget, channels=1 + seed % 2, **QUICK)
        assert (result.schedule is None) == (blocking.schedule is None)
        if result.schedule is not None:
            assert twin.replay(graph, result.schedule, budget).bad_step is None
            assert result.lower_bound <= blocking.cost * (1 + 1e-9)


@pytest.mark.parametrize("formulation", ["adaptive-offload", "offload"])
def test_a_plan_is_a_solution_of_the_model(formulation):
    for seed in range(10):
        graph, budget = small_case(seed, (6, 9))
        model = ro.build_model(graph, budget, formulation, channels=1 + seed % 2)
        plan = model.solve(**QUICK)
        if model.formulation.encode(model.pyomo, model.pyomo.context.problem, plan.schedule):
            assert holds(model.pyomo)
        else:
            assert formulation == "offload"  # it is not staged


def test_slow_compute_hides_every_transfer():
    graph = altered(ro.examples.chain(12), recomputable=False, page_in_time=0.25, page_out_time=0.25)
    result = ro.solve(graph, 6, channels=1)
    assert (result.status, result.cost, result.timing.stalls) == ("optimal", graph.base_cost, 0)
    assert ro.simulate(graph, result, overlap=False).cost > graph.base_cost


def test_channels_beat_both_recomputing_and_blocking_transfers():
    graph = ro.examples.transformer(3)
    result = ro.solve(graph, "50%", storage="pcie", channels=2, gap=0.03)
    assert result.status == "optimal"
    assert result.cost < ro.solve(graph, "50%", storage="pcie").lower_bound
    assert ro.simulate(graph, result).cost == result.cost == pytest.approx(sum(result.timing))
    assert "stalls" in str(result)
    assert (
        ro.solve(graph, "50%", storage="pcie", channels=2, warm_start=result.schedule, gap=0.03).cost
        <= result.cost
    )


@pytest.mark.parametrize("method", [None, "search"])
def test_constraints_and_a_storage_capacity_are_kept(method):
    graph = altered(ro.examples.chain(10), page_in_time=0.5, page_out_time=0.5)
    constraints = [NeverPage([0]), Keep([3]), MaxReruns(2), PhaseBudget(6, 12, 15)]
    storage = ro.Storage(read_bandwidth=2, write_bandwidth=2, capacity=4, seconds_per_cost=1)
    result = ro.solve(graph, 7, method, storage=storage, channels=1, constraints=constraints, **QUICK)
    replay = ro.simulate(graph, result)
    assert replay.valid
    assert 0 < len(replay.page_outs) <= 4


def test_a_plan_file_keeps_its_channels(tmp_path):
    result = ro.solve("example:edge-vgg", "60%", objective="energy", channels=1, max_slowdown=1.2, **QUICK)
    result.save(path := tmp_path / "plan.json")
    saved = ro.read_plan(path)
    assert (saved.channels, saved.overlap, saved.timing) == (1, False, result.timing)
    assert ro.simulate("example:edge-vgg", saved).timing == result.timing


def test_overlap_says_that_it_is_idealised_and_what_one_channel_takes():
    graph = ro.examples.resnet50()
    result = ro.solve(graph, "50%", storage="pcie", overlap=True)
    assert result.overhead == 0
    assert "Idealised" in result.message
    assert result.one_channel_time == ro.simulate(graph, result, channels=1).time > 1.2 * graph.base_cost


def test_so_do_check_place_and_the_header(cli, tmp_path):
    ro.solve("example:edge-vgg", "60%", storage="raspberry-pi-4", overlap=True).save(
        plan := tmp_path / "plan.json"
    )
    assert "Idealised" in cli("check", "example:edge-vgg", plan)[1]
    assert (
        "Idealised" in cli("place", "example:edge-vgg", plan, "--output", header := tmp_path / "arena.h")[1]
    )
    assert "Idealised" in header.read_text()


def test_least_memory_largest_batch_and_sweeps_take_channels():
    graph = altered(ro.examples.chain(8), recomputable=False, page_in_time=0.25, page_out_time=0.25)
    least = ro.min_memory(graph, 0, channels=2)
    assert (least.plan.overhead, least.peak_ram < graph.base_peak) == (0, True)
    assert ro.max_batch(graph, 12, max_overhead=0, channels=2).batch_size == 12 // least.peak_ram
    paging, baseline = ro.sweep(graph, [6], ["adaptive-offload", "greedy"], channels=1, workers=1)
    assert (paging.plan.channels, paging.overhead, baseline.status) == (1, 0, "infeasible")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"channels": 3, "storage": "nvme"}, ro.OptionError, "Give 1"),
        ({"channels": True, "storage": "nvme"}, ro.OptionError, "Give 1"),
        ({"channels": 1, "storage": "nvme", "overlap": True}, ro.OptionError, "Leave overlap out"),
        ({"channels": 1}, ro.GraphError, "name a storage"),
        ({"channels": 1, "method": "checkmate"}, ro.OptionError, "no use for channels"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        ro.solve("example:chain:4", 3, **options)
