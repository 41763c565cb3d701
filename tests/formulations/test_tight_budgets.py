"""The rows that tighten the LP, and the local proofs that nothing fits."""

import math
import random
from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt._support.clock import Clock
from remat_opt.core.problem import Problem
from remat_opt.formulations import Adaptive
from remat_opt.formulations.last_heavy_run import last_heavy_run
from remat_opt.formulations.merged.strengthening import rounded_row
from remat_opt.formulations.scale import usable_capacity
from remat_opt.heuristics.dead_ends import look_for_dead_end
from remat_opt.methods.assistance import Assistance
from remat_opt.methods.milp import Milp
from remat_opt.methods.pyomo_model import PyomoModel
from remat_opt.solvers import Request, Solver, holds
from tests.support.checks import assert_consistent, need_solver
from tests.support.graphs import CHAIN_OPTIMA, random_case, small
from tests.support.oracle import optimum
from tests.support.rules import random_constraints

ALONE = Assistance(greedy=False, repair=False, annealing=False, refuting=False, exhaustive_tensors=0)


@pytest.fixture
def tightened_at_once(monkeypatch):
    monkeypatch.setattr("remat_opt.methods.rounds.HARD_AFTER", 0)


def uneven_chain(length, seed):
    rng, chain = random.Random(seed), ro.examples.chain(length)
    return ro.Graph([ro.Node(x.id, rng.randint(1, 9), rng.randint(2, 5)) for x in chain.nodes], chain.edges)


@pytest.mark.usefixtures("tightened_at_once")
@pytest.mark.parametrize("first_order", [False, True])
def test_no_tightened_bound_exceeds_exhaustive_search(first_order, monkeypatch):
    if first_order:
        monkeypatch.setattr("remat_opt.solvers.highs._ROUGH_ROWS", 0)
    cases = [(*random_case(seed, operations=(7, 9)), seed % 3 == 0) for seed in range(60)]
    cases += [(uneven_chain(6, seed), 15 + seed % 3, False) for seed in range(15)]
    for seed, (graph, budget, is_constrained) in enumerate(cases):
        constraints, rules = random_constraints(graph, budget, seed)
        truth = optimum(graph, budget, rules=rules) if is_constrained else optimum(graph, budget)
        method = Milp(Adaptive(), assistance=ALONE)
        result = ro.solve(graph, budget, method, constraints=constraints * is_constrained, work_limit=0.5)
        assert_consistent(graph, result, truth)


@pytest.mark.usefixtures("tightened_at_once")
@pytest.mark.parametrize("solver", ["highs", "scip", "cbc"])
def test_every_solver_goes_through_the_lp_rounds(solver):
    need_solver(solver)
    model = ro.build_model("example:chain:8", 4)
    result = model.solve(solver)
    assert (result.status, result.cost) == ("optimal", CHAIN_OPTIMA[8, 4])
    assert all(x.is_binary() for x in model.pyomo.S.values())


def test_a_budget_a_byte_short_of_a_plan_is_rounded_down_to_one_with_the_same_optimum():
    lowered = 0
    for seed in range(40):
        rng, chain = random.Random(seed), ro.examples.chain(4)
        sizes = [rng.choice([1, 2, 2, 3]) * 3 * 2**25 + 64 * (rng.random() < 0.1) for _ in chain.nodes]
        nodes = [ro.Node(x.id, rng.randint(1, 9), size) for x, size in zip(chain.nodes, sizes, strict=True)]
        graph = ro.Graph(nodes, chain.edges)
        budget = graph.base_peak - rng.choice([0, 1, 65, 300, 300])
        usable, truth = usable_capacity(Problem(graph, budget)), optimum(graph, budget)
        assert optimum(graph, usable) == truth, seed
        assert_consistent(graph, ro.solve(graph, budget, Milp(Adaptive(), assistance=ALONE)), truth)
        lowered += usable < budget - 2**25
    assert lowered > 10


@pytest.mark.usefixtures("tightened_at_once")
def test_valid_schedules_keep_the_added_rows():
    graph = uneven_chain(24, 0)
    model = PyomoModel(problem := Problem(graph, 22), formulation := Adaptive())
    ro.solve(graph, 22, Milp(formulation, model, ALONE), work_limit=0.15)
    assert model.context.model.focus.spans
    assert model.context.model.focus.roundings
    for seed in range(5):
        plan = ro.solve(graph, 22, "search", seed=seed, work_limit=0.04)
        assert formulation.encode(model.block, problem, plan.schedule)
        assert holds(model.block, 1e-9)


@pytest.mark.usefixtures("tightened_at_once")
def test_tightening_raises_the_bound_where_reruns_nest():
    def bound(tightening):
        method = Milp(Adaptive(), assistance=Assistance(annealing=False, tightening=tightening))
        return ro.solve("example:chain:60", 7, method, work_limit=1).lower_bound

    assert bound(True) > 1.03 * bound(False)


def test_a_rounded_row_cuts_off_no_set_that_fits():
    rng = np.random.default_rng(0)
    sets = (np.arange(2**7)[:, None] >> np.arange(7)) & 1
    for _ in range(300):
        sizes, room = rng.integers(1, 30, 7), int(rng.integers(1, 90))
        weights, limit = rounded_row(sizes, rng.random(7) < 0.4, room, int(rng.choice(sizes)))
        assert (sets[sets @ sizes <= room] @ weights <= limit + 1e-9).all()


def test_a_rough_solve_gives_a_true_bound_or_the_proof_that_there_is_none(monkeypatch):
    monkeypatch.setattr("remat_opt.solvers.highs._ROUGH_ROWS", 0)
    model = pyo.ConcreteModel()
    model.x = pyo.Var(range(3), bounds=(0, 1))
    model.pairs = pyo.Constraint(range(3), rule=lambda m, i: m.x[i] + m.x[(i + 1) % 3] >= 1)
    model.cost = pyo.Objective(expr=10 + sum(model.x.values()))
    request = Request(clock=Clock(), gap=0, roughly=True)
    assert 11.49 < Solver("highs").solve(model, request).bound <= 11.5 + 1e-12
    model.few = pyo.Constraint(expr=sum(model.x.values()) <= 1)
    assert Solver("highs").solve(model, request).bound == math.inf


def test_a_local_proof_is_never_given_where_a_schedule_exists():
    dead_ends = heavy_runs = 0
    for seed in range(200):
        graph, _ = random_case(seed, operations=(6, 8))
        if seed % 2:
            nodes = [replace(x, output=x.output or index % 3 == 1) for index, x in enumerate(graph.nodes)]
            graph = ro.Graph(nodes, graph.edges)
        problem = Problem(graph, graph.fixed_ram + Problem(graph).indexed.least_ram)
        footprints = problem.indexed.footprints[:-1]
        model = last_heavy_run(problem, np.flatnonzero(footprints >= np.sort(footprints)[-2]).tolist())
        is_too_heavy = Solver("highs").solve(model, Request(clock=Clock(), gap=0.5)).bound == math.inf
        is_dead_end = any(x is not None for x in look_for_dead_end(problem))
        if is_dead_end or is_too_heavy:
            assert optimum(graph, problem.budget, reorder=True) == math.inf, seed
        dead_ends, heavy_runs = dead_ends + is_dead_end, heavy_runs + is_too_heavy
    assert min(dead_ends, heavy_runs) > 10


def test_a_dead_end_in_a_large_graph_is_named():
    # Whichever of b and c comes second needs a beside the other.
    knot = small({"a": 2, "b": 1, "c": 2, "d": 1}, {"b": "a", "c": "a", "d": "bc"})
    chain = ro.examples.chain(25)
    graph = ro.Graph([*chain.nodes, *knot.nodes], [*chain.edges, *knot.edges])
    result = ro.solve(graph, 4, work_limit=30)
    assert (result.status, result.covers.paging) == ("infeasible", False)
    assert "the inputs of operation 'd' cannot all be made" in result.message
