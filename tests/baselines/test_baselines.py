import itertools
import math
import random

import pytest

import remat_opt as ro
from remat_opt.baselines import ChenGreedy, Griewank, GroupMerge, Knapsack, candidate_graph, evaluate_split
from remat_opt.baselines.base import Baseline
from remat_opt.baselines.packers import PACKERS
from remat_opt.methods.table import METHODS
from tests.support.checks import assert_consistent, assert_sound, need_module
from tests.support.graphs import random_case, small
from tests.support.oracle import optimum

BASELINES = [name for name, method in METHODS.items() if isinstance(method, Baseline)]
WITH_A_KNOB = ["chen-greedy", "chen-greedy-linear", "griewank", "group-merge", "knapsack"]


def reruns(result):
    computed = [step.node for step in result.schedule if step.action == "compute"]
    return sorted(node for position, node in enumerate(computed) if node in computed[:position])


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("keep-all", []),
        ("keep-articulation", [0]),  # the ends of a path are no articulation points, and 8 is still there
        ("chen-sqrt-linear", [0, 1, 3, 4, 6, 7]),  # keeps 2, 5, 8
        ("chen-sqrt", [0, 1, 3, 5, 7]),  # of 1..7 keeps 2, 4, 6
        (ChenGreedy(linear=True, segment_bytes=3), [0, 1, 2, 4, 5, 6]),
        (GroupMerge(cap=3), [0, 1, 2, 4, 5, 6]),
        (Knapsack(cap=0), [0, 1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_what_each_rule_reruns_on_a_chain(method, expected):
    assert reruns(ro.solve("example:chain:9", 100, method)) == expected


def test_keep_last_is_quadratic_in_three_slots():
    result = ro.solve("example:chain:8", 3, "keep-last")
    assert (result.cost, result.peak_ram) == (17 + 8 * 9 // 2, 3)


def test_group_merge_counts_a_shared_group_once():
    nodes = [ro.Node(name, 1, 1, backward=name == "g") for name in "abcdeg"]
    graph = ro.Graph(nodes, map(tuple, ["ab", "ac", "bd", "cd", "de", "eg", "dg"]))
    result = ro.solve(graph, 100, GroupMerge(cap=4))
    assert (reruns(result), result.stats["estimate"]) == (list("abcd"), 1 + 4)


@pytest.mark.parametrize(("length", "slots"), list(itertools.product([4, 8, 13, 30], [1, 2, 3, 5])))
def test_griewank_meets_revolves_closed_form(length, slots):
    states = length + 1
    repeats = next(r for r in itertools.count() if math.comb(slots + r, slots) >= states)
    forward_steps = repeats * states - math.comb(slots + repeats, slots + 1)
    result = ro.solve(ro.examples.chain(length), slots + 2, "griewank")
    assert result.cost == forward_steps + states
    assert ro.solve(ro.examples.chain(length), 100, Griewank(slots=slots)).cost <= result.cost


@pytest.mark.parametrize(("length", "slots"), [(10, 2), (25, 3), (40, 6)])
def test_griewank_agrees_with_checkpoint_schedules(length, slots):
    need_module("checkpoint_schedules")
    from checkpoint_schedules import EndReverse, Forward, Revolve

    actions = itertools.takewhile(
        lambda action: not isinstance(action, EndReverse), Revolve(length + 1, slots)
    )
    # It counts one more forward step before each reverse step, where we count the backward node.
    steps = sum(action.n1 - action.n0 for action in actions if isinstance(action, Forward))
    assert ro.solve(ro.examples.chain(length), slots + 2, "griewank").cost == steps


@pytest.mark.parametrize("algorithm", ["dp", "milp"])
def test_exact_knapsacks_equal_brute_force(algorithm):
    rng = random.Random(0)
    cases = [([25, 5, 22, 26], [25, 2, 27, 28], 72)]
    cases += [
        (rng.choices(range(40), k=8), rng.choices(range(30), k=8), rng.randrange(120)) for _ in range(25)
    ]
    optima = []
    for weights, values, capacity in cases:
        taken = PACKERS[algorithm](weights, values)(capacity)
        subsets = (s for size in range(9) for s in itertools.combinations(range(len(weights)), size))
        optima.append(
            max(sum(values[i] for i in s) for s in subsets if sum(weights[i] for i in s) <= capacity)
        )
        assert sum(weights[i] for i in taken) <= capacity
        assert sum(values[i] for i in taken) == optima[-1]
    assert optima[0] == 57


def test_the_greedy_knapsack_goes_by_density():
    assert sorted(PACKERS["greedy"]([6, 5, 5], [7, 5, 5])(10)) == [0]


@pytest.fixture
def five():
    facts = {1: (100, 1), 2: (50, 2), 3: (10, 3), 4: (10, 3), 5: (51, 2)}
    nodes = [*(ro.Node(name, *values) for name, values in facts.items()), ro.Node("g", 1, 1, backward=True)]
    return ro.Graph(nodes, [*itertools.pairwise(facts), (1, "g"), (2, "g"), (5, "g")])


def test_a_users_split(five):
    split = evaluate_split(five, saved=[1], recomputed=[2, 5])
    assert (split.saved_bytes, split.recomputed_cost, split.peak_ram) == (1, 101, 7)


@pytest.mark.parametrize(
    ("recomputed", "fault"), [([2], "misses 5"), ([1, 2, 5], "repeats 1"), ([2, 3, 5], "no cand")]
)
def test_a_split_names_each_candidate_once(five, recomputed, fault):
    with pytest.raises(ro.OptionError, match=fault):
        evaluate_split(five, [1], recomputed)


def test_the_candidates_only_graph(five):
    assert set(candidate_graph(five).edges) == {(1, 2)}
    assert set(candidate_graph(five, through_paths=True).edges) == {(1, 2), (2, 5)}


@pytest.mark.parametrize(
    ("sizes", "reads", "outputs", "order"),
    [
        ({"X": 12, "Y": 20, "Z": 60, "W": 15, "V": 60}, {"Z": "XY", "W": "XY", "V": "W"}, "ZV", "XYWZV"),
        ({"X": 4, "Y": 3, "Z": 6}, {"Z": "Y"}, "XZ", "YZX"),
    ],
)
def test_list_order(sizes, reads, outputs, order):
    graph = small(sizes, reads, outputs)
    for result in (ro.solve(graph, 1000, "list-order"), ro.solve(graph, 1000, "checkmate", order="list")):
        assert "".join(step.node for step in result.schedule if step.action == "compute") == order
        assert (result.bound_class, ro.simulate(graph, result).valid) == ("any-order", True)


@pytest.mark.parametrize("method", BASELINES)
def test_no_baseline_breaks_a_rule_or_beats_the_optimum(method):
    for seed in range(60):
        graph, budget = random_case(seed, operations=(5, 7))
        truth = optimum(graph, budget, reorder=method == "list-order")
        assert_consistent(graph, ro.solve(graph, budget, method), truth)
        assert_sound(graph, ro.solve(graph, "2000%", method))


@pytest.mark.parametrize("method", [*WITH_A_KNOB, "chen-sqrt-linear", "greedy"])
def test_fits_mobilenet(method):
    graph = ro.examples.mobilenet()
    assert_sound(graph, ro.solve(graph, "70%", method))


def test_a_baseline_that_does_not_fit_says_so():
    result = ro.solve("example:chain:8", 4, "keep-all")
    assert (result.status, "lowest peak reached is 10 B" in result.message) == ("no_solution", True)
    flat = small(dict.fromkeys("abcd", 1), {"b": "a", "c": "b", "d": "a"})
    assert "marked backward" in ro.solve(flat, 2, "chen-sqrt").message


def test_methods_are_listed(cli):
    listing = cli("methods")[1]
    assert all(name in listing for name in METHODS)
    assert len(BASELINES) == 12


def test_pytorchs_estimate_stands_beside_the_replayed_peak(five):
    split = evaluate_split(five, saved=[1], recomputed=[2, 5])
    assert [level.bytes for level in split.trace] == [1, 3, 5, 3, 1, 0]
    assert [level.label for level in split.trace[:4]] == [
        "saved",
        "recompute 5",
        "recompute 2 for 5",
        "drop 5",
    ]
    assert (split.estimated_peak, split.peak_ram) == (5, 7)


def test_the_estimate_equals_pytorchs_own_on_chains():
    need_module("torch")
    from torch._functorch._activation_checkpointing.knapsack_evaluator import KnapsackEvaluator

    for seed in range(20):
        rng, chain = random.Random(seed), ro.examples.chain(8)
        graph = ro.Graph(
            [ro.Node(n.id, 1, rng.randint(1, 9), backward=n.backward) for n in chain.nodes], chain.edges
        )
        # PyTorch counts a saved tensor twice where a burst's last rerun reads it, so none does here.
        candidates = sorted(rng.sample(range(8), 7))
        dropped = [*candidates[seed % 2 : 3], *candidates[4 + seed % 2 :]]
        saved, sizes = (
            [node for node in candidates if node not in dropped],
            {node: graph.node(node).cost_ram for node in candidates},
        )
        theirs = KnapsackEvaluator(None)._get_backward_memory_from_topologically_sorted_graph(
            candidate_graph(graph, candidates, through_paths=True),
            sizes,
            set(saved),
            sum(map(sizes.get, saved)),
        )
        ours = evaluate_split(graph, saved, dropped, candidates).trace
        assert [level.bytes for level in ours] == [level for level, _ in theirs]


@pytest.mark.parametrize("shape", [list, lambda saved: (0.0, saved, [])])
def test_a_users_own_algorithm_and_candidates(shape):
    def last_ones(sizes, costs, cap):
        assert (sizes, costs) == ([1, 1, 1], [1, 1, 1])
        return shape(list(range(3 - cap, 3)))

    result = ro.solve("example:chain:8", 10, Knapsack(algorithm=last_ones, candidates=[1, "[35]"], cap=2))
    assert (result.stats["saved"], result.stats["estimated_peak"]) == ([3, 5], 2)
    assert result.stats["estimate_trace"][0] == [2, "saved"]
    assert set(ro.simulate("example:chain:8", result).reruns) == {0, 1, 2, 4, 6}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": lambda *_: [0, 1, 2], "cap": 2}, "under a cap of 2"),
        ({"algorithm": lambda *_: [True, False]}, "positions"),
        ({"algorithm": lambda *_: None}, "positions"),
        ({"candidates": [12]}, "not a forward tensor"),
    ],
)
def test_a_knapsack_that_breaks_its_contract_is_refused(options, message):
    with pytest.raises(ro.OptionError, match=message):
        ro.solve("example:chain:8", 10, Knapsack(**options))
