import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import remat_opt as ro
from tests.support import twin
from tests.support.graphs import altered, random_graph, small

ACTIONS = ["compute", "compute", "free", "page_out", "page_in"]


@given(st.integers(0, 10**6), st.booleans())
def test_agrees_with_the_twin_on_random_walks(seed, reorder):
    rng, graph = random.Random(seed), random_graph(seed, paging=True)
    steps = []
    for _ in range(150):
        step = (rng.choice(ACTIONS), rng.choice(graph.nodes).id)
        if (
            len(twin.replay(graph, [*steps, step], reorder=reorder).timeline) > len(steps)
            or rng.random() < 0.003
        ):
            steps.append(step)
    budget = graph.budget_bytes(rng.choice(["80%", "400%"]))
    replay, expected = (
        ro.simulate(graph, steps, budget, reorder=reorder),
        twin.replay(graph, steps, budget, reorder),
    )
    assert (replay.valid, replay.bad_step) == (expected.bad_step is None, expected.bad_step)
    assert replay.timeline.tolist() == expected.timeline
    assert replay.cost == pytest.approx(expected.cost, rel=1e-12, abs=0)
    if expected.timeline:
        assert set(replay.resident_at(-1)) == expected.resident


@pytest.mark.parametrize(
    ("steps", "bad_step", "reason"),
    [
        ("compute z", 0, "no such node"),
        ("compute b", 0, "input 'a' is not resident"),
        ("compute c", 0, "runs 'b' first"),
        ("compute a, compute a", 1, "already resident"),
        ("free a", 0, "not resident"),
        ("compute a, free a, page_in a", 2, "not on storage"),
        ("compute a, compute b, compute c", 2, "reaches 7 B, over the budget of 6 B"),
        ("compute a, compute b", 2, "'c' has never run"),
        ("compute a, compute b, free b, compute c", 4, "output 'b' is not resident"),
    ],
)
def test_names_the_first_bad_step(steps, bad_step, reason):
    graph = small({"a": 1, "b": 2, "c": 4}, {"b": "a"}, outputs="b")
    replay = ro.simulate(graph, [step.split() for step in steps.split(",")], budget=6)
    assert (replay.valid, replay.bad_step) == (False, bad_step)
    assert reason in replay.message


def test_a_run_once_operation_cannot_be_rerun():
    graph = altered(small({"a": 1}, {}), recomputable=False)
    assert (
        "not recomputable" in ro.simulate(graph, [("compute", "a"), ("free", "a"), ("compute", "a")]).message
    )


def test_a_rerun_holds_a_second_copy_of_a_resident_result():
    graph = ro.Graph(
        [ro.Node("a", 1, 1, workspace=100), ro.Node("b", 0, 10, produced_by="a")], fixed_ram=1000
    )
    replay = ro.simulate(graph, [("compute", "a"), ("free", "a"), ("compute", "a")])
    assert replay.timeline.tolist() == [1111, 1010, 1121]


def test_transfers_without_prices_are_pointed_out():
    replay = ro.simulate(small({"a": 1}, {}), [("compute", "a"), ("page_out", "a")])
    assert replay.valid
    assert "no cost data" in replay.message


@pytest.mark.parametrize("steps", [None, [("run", 0)], [("compute",)], [("compute", 1.5)], ["compute"]])
def test_malformed_steps(steps):
    with pytest.raises(ro.PlanError):
        ro.simulate("example:chain:2", steps)
