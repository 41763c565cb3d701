import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import remat_opt as ro
from remat_opt.core.problem import Problem, Rules
from remat_opt.encodings.runs import given_runs
from remat_opt.heuristics.annealing.annealer import Annealer
from tests.support import twin
from tests.support.checks import assert_consistent, assert_sound
from tests.support.graphs import random_case, small
from tests.support.oracle import optimum


def plain_steps(graph, runs):
    """The twin of the annealer's bookkeeping: free each tensor after the last read that it serves."""
    plain = twin.Plain(graph)
    live, steps = set(plain.outputs), []
    for op in (graph.order[run] for run in reversed(runs)):
        steps += [("free", tensor) for tensor in (plain.makes[op] | plain.reads[op]) - live] + [
            ("compute", op)
        ]
        live = live - plain.makes[op] | plain.reads[op]
    return steps[::-1]


@pytest.mark.parametrize("reorder", [False, True])
def test_the_annealers_own_accounts_match_the_twin(reorder):
    for seed in range(40):
        graph, budget = random_case(seed, operations=(8, 30))
        problem = Problem(graph, budget, Rules(reorder=reorder))
        annealer = Annealer(problem, given_runs(problem), given_runs(problem), seed)
        for temperature in (3.0, 0.3, 0.03):
            annealer.walk(3000, temperature)
            steps = plain_steps(graph, annealer.runs)
            outcome = twin.replay(graph, steps, reorder=reorder)
            assert outcome.bad_step is None
            during = [
                ram for ram, (action, _) in zip(outcome.timeline, steps, strict=True) if action == "compute"
            ]
            assert annealer._profile.total[0] == sum(max(0, ram - budget) for ram in during)


@pytest.mark.parametrize("reorder", [False, True])
def test_search_alone_finds_small_optima(reorder):
    missed = set()
    for seed in range(60):
        graph, budget = random_case(seed, operations=(5, 7))
        truth = optimum(graph, budget, reorder=reorder)
        result = ro.solve(graph, budget, "search", reorder=reorder, work_limit=0.1)
        if not assert_consistent(graph, result, truth) and truth < math.inf:
            missed.add(seed)
    assert missed == set()


def test_reorder_reaches_the_optimum_of_any_order():
    for seed in range(80):
        graph, budget = random_case(seed, operations=(5, 7))
        truth = optimum(graph, budget, reorder=True)
        result = ro.solve(graph, budget, reorder=True)
        assert assert_consistent(graph, result, truth) == (truth < math.inf)
        assert result.bound_class == "any-order"
        assert result.status in ("optimal", "infeasible")


def test_an_infeasible_order_suggests_reordering():
    nodes = [
        ro.Node(name, 1, size, recomputable=name != "a")
        for name, size in zip("abcd", (4, 4, 1, 1), strict=True)
    ]
    graph = ro.Graph(nodes, [("a", "c"), ("b", "d")])
    result = ro.solve(graph, 6)
    assert (result.status, "--reorder" in result.message) == ("infeasible", True)
    assert ro.solve(graph, 6, reorder=True).overhead == 0


def test_run_once_operations_keep_their_order_under_reorder():
    graph = small({"a": 4, "b": 4, "c": 1, "d": 1}, {"c": "a", "d": "b"})
    pinned = ro.Graph([ro.Node(n.id, 1, n.cost_ram, recomputable=False) for n in graph.nodes], graph.edges)
    assert ro.solve(pinned, 6, reorder=True).status == "infeasible"


def test_a_tight_chain():
    result = ro.solve("example:chain:16", 6, work_limit=2)
    assert result.cost <= 47
    assert_sound(ro.examples.chain(16), result)


def test_depth_is_no_limit():
    result = ro.solve("example:chain:10000", "50%", "search", work_limit=0.02)
    assert result.status == "feasible"


@pytest.mark.parametrize("method", ["adaptive", "search"])
def test_a_seed_and_a_work_limit_give_one_plan_in_every_process(method):
    def plan(hash_seed):
        command = "-m remat_opt solve example:resnet50 --budget 28% --json --seed 3 --work-limit 1.5"
        command += f" --method {method}"
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return json.loads(subprocess.check_output([sys.executable, *command.split()], env=environment))

    first, second = plan("1"), plan("2")
    assert first["steps"] == second["steps"] != []
    assert first["status"] == "feasible"


def test_progress_only_improves():
    seen = []
    result = ro.solve("example:resnet50", "30%", work_limit=1, progress=seen.append)
    costs, bounds, seconds = np.array([step for step in seen if step.cost is not None]).T
    assert (np.diff([-costs, bounds, seconds]) >= 0).all()
    assert (costs[-1], bounds[-1]) == (result.cost, result.lower_bound)


def test_an_error_in_the_progress_callback_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        ro.solve(
            "example:chain:60", 8, progress=lambda progress: progress.seconds > 0.5 and 1 / 0, time_limit=20
        )


def test_no_time_at_all_still_gives_the_greedy_plan():
    result = ro.solve("example:resnet50", "50%", time_limit=0)
    assert (result.status, result.found_by) == ("feasible", "greedy")


def test_one_thread_takes_turns():
    result = ro.solve("example:chain:40", 8, threads=1, time_limit=3)
    assert_sound(ro.examples.chain(40), result)
