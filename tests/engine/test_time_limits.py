"""Deadlines."""

import pytest

import remat_opt as ro
from remat_opt._support.clock import Clock, enforcing
from remat_opt.core.problem import Problem
from remat_opt.formulations.merged import model as merged_model
from remat_opt.heuristics.greedy import evict_greedily
from remat_opt.solvers import Solver, cbc, through_pyomo
from remat_opt.studies.largest_batch import _at_batch, _base_peaks
from tests.support.checks import need_solver
from tests.support.graphs import random_graph


def test_eviction_gives_up_once_the_solve_is_over():
    problem, clock = Problem(ro.examples.chain(20_000), 10_000), Clock()
    with enforcing(clock):
        assert evict_greedily(problem) is not None
        clock.settle()
        assert evict_greedily(problem) is None


def test_a_scaled_graph_equals_one_built_with_every_check():
    for seed in range(30):
        graph = random_graph(seed, paging=True)
        scaled = _at_batch(graph, 7, 3)
        rebuilt = ro.Graph.from_networkx(scaled.to_networkx())
        assert (scaled, scaled.base_cost, scaled.base_peak) == (rebuilt, rebuilt.base_cost, rebuilt.base_peak)
        assert _base_peaks(graph, 3)(7) == rebuilt.base_peak != graph.base_peak


def test_a_deadline_that_passes_while_a_solution_is_read_is_no_solver_error(monkeypatch):
    need_solver("cbc")
    solve, load = Solver.solve, through_pyomo._load
    clocks = []
    monkeypatch.setattr(
        Solver, "solve", lambda s, m, request: clocks.append(request.clock) or solve(s, m, request)
    )
    monkeypatch.setattr(through_pyomo, "_load", lambda *given: clocks[-1].settle() or load(*given))
    monkeypatch.setattr(cbc.Cbc, "read_ending", lambda *_: "maxTimeLimit")
    assert ro.solve("example:chain:4", 4, ro.formulations.Checkmate(bare=True), solver="cbc").cost == 11


@pytest.mark.parametrize("method", ["adaptive", "adaptive-rounding"])
def test_a_deadline_in_the_middle_of_a_refinement_leaves_a_result(method, monkeypatch):
    scope_at = merged_model.scope_at

    def stop_in_the_second_model(context, *arguments):
        if context.round or context.model.points[1:]:
            context.clock.settle()
        return scope_at(context, *arguments)

    monkeypatch.setattr(merged_model, "scope_at", stop_in_the_second_model)
    assert ro.solve("example:chain:30", 6, method).status in ("feasible", "no_solution")
