"""Small exact models that improve a plan."""

import itertools
import random

import numpy as np
import pytest

import remat_opt as ro
from remat_opt._support.clock import Clock
from remat_opt.core.problem import Problem
from remat_opt.encodings.candidates import reruns_in, reruns_of_idle_inputs, with_candidates
from remat_opt.encodings.runs import first_runs, runs_of, schedule_from_runs
from remat_opt.formulations import Adaptive
from remat_opt.formulations.scale import scale_of
from remat_opt.formulations.subsequence import Subsequence
from remat_opt.methods.assistance import Assistance
from remat_opt.methods.milp import Milp
from remat_opt.simulator import replay
from remat_opt.solvers import Request, Solver, holds
from tests.support.checks import assert_consistent, assert_sound, need_solver
from tests.support.graphs import CHAIN_OPTIMA, random_case
from tests.support.oracle import optimum

POLISHED = Assistance(annealing=False, repair=False, tightening=False, exhaustive_tensors=0)


@pytest.fixture
def polished_at_once(monkeypatch):
    monkeypatch.setattr("remat_opt.methods.rounds.HARD_AFTER", 0)
    monkeypatch.setattr("remat_opt.methods.portfolio.POLISHING_SHARE", 0.9)


def test_the_model_finds_the_cheapest_subsequence_that_fits():
    compared = 0
    for seed in range(150):
        graph, budget = random_case(seed, operations=(6, 9))
        if (plan := ro.solve(graph, budget, "greedy").schedule) is None:
            continue
        problem, rng = Problem(graph, budget), random.Random(seed)
        runs, may_rerun = runs_of(problem, plan), np.flatnonzero(problem.limits.may_rerun).tolist()
        extra = {v: {u for u in may_rerun if rng.random() < 0.2} for v in reruns_in(problem, runs)}
        longer, is_own = with_candidates(problem, runs, extra)
        optional = ~first_runs(problem, longer)
        if not 1 < optional.sum() <= 8:
            continue
        assert longer[is_own].tolist() == runs.tolist()
        costs = []
        for choice in itertools.product([False, True], repeat=optional.sum()):
            made = ~optional
            made[optional] = choice
            judged = replay(problem, schedule_from_runs(problem, longer[made]))
            costs += [judged.cost] * judged.valid
        model = Subsequence(problem, scale_of(problem), longer, optional, is_own)
        assert holds(model.block, 1e-9), seed
        assert Solver("highs").solve(model.block, Request(clock=Clock(60), gap=0)).has_solution
        found = replay(problem, schedule_from_runs(problem, model.decode()))
        # A few bytes in gigabytes are within the solver's tolerance, and the simulator rejects such a plan.
        assert found.peak_ram <= budget * (1 + 1e-6), seed
        assert found.cost <= min(costs) * (1 + 1e-7), seed
        compared += found.valid and len(set(costs)) > 1
    assert compared > 20


def test_one_window_over_a_chain_reaches_the_closed_form():
    problem = Problem(graph := ro.examples.chain(8), 4)
    runs = runs_of(problem, ro.solve(graph, 4, "keep-last").schedule)
    longer, is_own = with_candidates(problem, runs, reruns_of_idle_inputs(problem, runs, range(8), 8))
    model = Subsequence(problem, scale_of(problem), longer, ~first_runs(problem, longer), is_own)
    Solver("highs").solve(model.block, Request(clock=Clock(60), gap=0))
    assert replay(problem, schedule_from_runs(problem, model.decode())).cost == CHAIN_OPTIMA[8, 4]


@pytest.mark.usefixtures("polished_at_once")
@pytest.mark.parametrize("reorder", [False, True])
def test_no_claim_contradicts_exhaustive_search(reorder):
    for seed in range(60):
        graph, budget = random_case(seed, operations=(6, 8))
        result = ro.solve(graph, budget, Milp(Adaptive(), assistance=POLISHED), reorder=reorder, work_limit=1)
        assert_consistent(graph, result, optimum(graph, budget, reorder=reorder))


@pytest.mark.usefixtures("polished_at_once")
@pytest.mark.parametrize("solver", ["highs", "scip", "cbc", "glpk"])
def test_every_solver_improves_on_greedy(solver):
    need_solver(solver)
    graph, method = ro.examples.chain(12), Milp(Adaptive(), assistance=POLISHED)
    result = ro.solve(graph, 5, method, solver=solver, gap=0.05)
    assert (result.found_by, result.cost < ro.solve(graph, 5, "greedy").cost) == ("polishing", True)
    assert_sound(graph, result)
