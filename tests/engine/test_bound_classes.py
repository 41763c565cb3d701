"""A result says exactly which schedules its proof covers, and a false bound is withdrawn."""

import json
import math
from dataclasses import dataclass, replace

import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.core.problem import Problem
from remat_opt.encodings.classes import class_of
from remat_opt.formulations import (
    Adaptive,
    AdaptiveOffload,
    Checkmate,
    Formulation,
    Offload,
)
from remat_opt.methods.table import METHODS
from remat_opt.solvers.highs import Highs
from tests.support.checks import assert_consistent
from tests.support.graphs import altered, random_case, small
from tests.support.oracle import optimum, staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

CHAIN = altered(ro.examples.chain(4), page_in_time=0.75, page_out_time=0.75)


def test_two_optima_stand_under_two_classes(tmp_path):
    plain, paged = (ro.solve(CHAIN, 3, method) for method in ("adaptive", "adaptive-offload"))
    assert [(r.status, r.cost, r.bound_class) for r in (plain, paged)] == [
        ("optimal", 15, "given-order"),
        ("optimal", 13, "given-order"),
    ]
    assert (plain.covers.paging, paged.covers.paging) == (False, True)
    assert "no paging" in str(plain)
    plain.save(tmp_path / "plan.json")
    stated = {"order": "given-order", "paging": False, "reruns": True, "constrained": False}
    assert json.loads((tmp_path / "plan.json").read_text())["covers"] == stated
    assert ro.read_plan(tmp_path / "plan.json").covers == ro.ScheduleClass(**stated)


@pytest.mark.parametrize("form", [Offload, AdaptiveOffload])
def test_a_bound_without_reruns_says_so(form):
    assert not ro.solve(CHAIN, 3, form(recompute=False)).covers.reruns


@pytest.mark.parametrize(
    ("graph", "budget"),
    [
        (altered(CHAIN, recomputable=False), 3),  # counting shows it
        (small({"a": 2, "b": 1, "c": 2, "d": 1}, {"b": "a", "c": "a", "d": "bc"}), 4),  # only a search does
    ],
)
def test_infeasible_without_paging_is_not_infeasible_with_it(graph, budget):
    graph = altered(graph, page_in_time=1, page_out_time=1)
    result = ro.solve(graph, budget)
    assert (result.status, result.covers.paging) == ("infeasible", False)
    assert "without paging" in result.message
    assert "--storage" in result.message
    assert ro.solve(graph, budget, "adaptive-offload").status == "optimal"


def test_every_claim_holds_for_the_class_that_it_states():
    methods = [Adaptive(), AdaptiveOffload(recompute=False), Checkmate(), "greedy"]
    for seed in range(50):
        graph, budget = random_case(seed, operations=(4, 6), paging=True)
        for method in methods:
            result = ro.solve(graph, budget, method)
            covers = result.covers
            if covers.order == "staged":
                truth = staged_optimum(graph, budget, paging=covers.paging)
            else:
                truth = optimum(graph, budget, paging=covers.paging, recompute=covers.reruns)
            assert_consistent(graph, result, truth)


def test_the_class_of_a_schedule():
    graph = small({"a": 3, "b": 3, "c": 3, "d": 1, "e": 2}, {"c": "a", "d": "ab", "e": "bcd"})
    assert class_of(Problem(graph), ro.solve(graph, 9).schedule).order == "given-order"  # no staged one fits
    assert class_of(Problem(graph), ro.solve(graph, 9, reorder=True).schedule).order == "any-order"
    for seed in range(40):
        graph, budget = random_case(seed, operations=(4, 6), paging=True)
        if schedule := ro.solve(graph, budget, "offload").schedule:
            its_class = class_of(Problem(graph), schedule)
            assert its_class.order == "staged"
            assert its_class.paging == any(step.action == "page_in" for step in schedule)


@pytest.mark.parametrize("method", METHODS)
def test_counting_proves_infeasibility_for_every_method(method):
    result = ro.solve(CHAIN, 2, method)
    assert (result.status, result.covers.paging, result.covers.reruns) == ("infeasible", True, True)
    assert "needs 3 B" in result.message


@pytest.mark.parametrize("bound", [50, math.inf])
def test_a_false_bound_is_recorded_and_warned_of(bound, monkeypatch):
    solve = Highs.solve
    monkeypatch.setattr(Highs, "solve", lambda *arguments: replace(solve(*arguments), bound=bound))
    with pytest.warns(ro.ProofWarning, match="'checkmate' claimed"):
        result = ro.solve("example:chain:8", 4, "checkmate")
    assert (result.status, result.cost, result.lower_bound) == ("feasible", 26, 17)
    assert (result.stats["contradictions"], "withdrawn" in result.message) == (1, True)
    with pytest.raises(ro.ProofWarning):  # and so it is in every other test
        ro.solve("example:chain:8", 4, "checkmate")


@dataclass(frozen=True, kw_only=True)
class Overpriced(Formulation):
    bound_class = "given-order"

    def build(self, block, problem):
        block.x = pyo.Var(bounds=(100, 101))
        block.cost = pyo.Objective(expr=block.x)

    def decode(self, block, problem):
        return ro.solve(problem.graph, problem.budget).schedule


def test_a_false_bound_in_a_sweeps_worker_reaches_the_caller():
    with pytest.warns(ro.ProofWarning):
        ro.sweep("example:chain:4", [4], [Overpriced()], workers=1)


def test_a_plan_outside_the_class_contradicts_nothing():
    graph = small({"a": 3, "b": 3, "c": 3, "d": 1, "e": 2}, {"c": "a", "d": "ab", "e": "bcd"})
    result = ro.solve(graph, 9, "checkmate", warm_start=ro.solve(graph, 9).schedule)
    assert (result.status, result.cost, result.lower_bound) == ("feasible", 7, 5)
    assert "No staged schedule fits" in result.message
