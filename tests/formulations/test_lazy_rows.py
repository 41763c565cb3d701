"""The full models answer at once, and with lazy rows they are still the full models."""

import math

import pytest

import remat_opt as ro
from remat_opt.core.problem import Problem
from remat_opt.encodings.classes import class_of
from remat_opt.formulations import Checkmate, Offload, Rounding
from remat_opt.formulations.staged.layout import Extent
from tests.support.checks import assert_consistent, assert_sound
from tests.support.graphs import altered, random_case
from tests.support.oracle import staged_optimum
from tests.support.rules import PlainRules, random_constraints

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")


@pytest.fixture
def _lazy_on_small_graphs(monkeypatch):
    monkeypatch.setattr("remat_opt.formulations.staged.layout.MAX_WRITTEN_AT_ONCE", 0)
    monkeypatch.setattr("remat_opt.formulations.staged.layout.Extent", lambda: Extent(depth=1))
    monkeypatch.setattr("remat_opt.formulations.staged.lazy.LAZY_NEIGHBOURS", 0)


def cases(form):
    paging = form is Offload
    for seed in range(2000, 2080 if paging else 2160):
        graph, budget = random_case(seed, operations=(4, 6) if paging else (6, 9), paging=paging)
        yield (
            seed,
            graph,
            budget,
            *(random_constraints(graph, budget, seed) if seed % 2 else ([], PlainRules())),
        )


@pytest.mark.usefixtures("_lazy_on_small_graphs")
@pytest.mark.parametrize("form", [Checkmate, Offload])
def test_the_lazy_milp_equals_exhaustive_search(form):
    most_rounds = 0
    for seed, graph, budget, constraints, rules in cases(form):
        result = ro.solve(graph, budget, form(), constraints=constraints)
        truth = staged_optimum(graph, budget, paging=form is Offload, rules=rules)
        assert assert_consistent(graph, result, truth) == (truth < math.inf), seed
        assert result.status != "feasible", seed
        most_rounds = max(most_rounds, result.stats["rounds"])
    assert most_rounds > 1


@pytest.mark.usefixtures("_lazy_on_small_graphs")
@pytest.mark.parametrize("form", [Checkmate, Offload, Rounding])
def test_the_lazy_lp_equals_the_whole_one(form):
    chains = [
        (0, altered(ro.examples.chain(8), page_in_time=2, page_out_time=2), b, [], None) for b in range(3, 9)
    ]
    for seed, graph, budget, constraints, _ in [*chains, *cases(form)]:
        lazy, whole = (
            ro.build_model(graph, budget, form(bare=bare), constraints=constraints).relax()
            for bare in (False, True)
        )
        assert lazy.status == whole.status, seed
        assert (lazy.lower_bound or 0) == pytest.approx(whole.lower_bound or 0, rel=1e-6), seed


def test_the_user_gets_the_whole_model_with_the_solution_in_it():
    lazy, bare = (ro.build_model("example:chain:20", 20, Checkmate(bare=bare)) for bare in (False, True))
    result = lazy.solve()
    assert result.stats["variables"] < lazy.pyomo.nvariables() == bare.pyomo.nvariables()
    assert sum(run.value for run in lazy.pyomo.R.values()) == result.cost == 43


@pytest.mark.parametrize("form", [Checkmate, Offload, Rounding])
def test_with_no_time_the_greedy_start_is_the_answer_unless_bare(form):
    graph, storage = ro.examples.unet(), "pcie" if form is Offload else None
    result = ro.solve(graph, "60%", form(), storage=storage, time_limit=0)
    assert (result.status, result.found_by, result.lower_bound) == ("feasible", "greedy", result.base_cost)
    assert_sound(graph, result)
    bare = ro.solve(graph, "60%", form(bare=True), storage=storage, time_limit=0)
    working = {Checkmate: "'adaptive'", Offload: "'adaptive-offload'", Rounding: "'adaptive-rounding'"}[form]
    assert (bare.status, working in bare.message) == ("no_solution", True)


def test_a_greedy_start_that_pages_is_staged_and_starts_the_solver():
    for seed in range(60):
        graph, budget = random_case(seed, paging=True)
        model = ro.build_model(graph, budget, "offload")
        if schedule := model.solve(time_limit=0).schedule:
            assert class_of(Problem(graph), schedule).order == "staged", seed
            assert model.formulation.encode(model.pyomo, model.pyomo.context.problem, schedule), seed
            assert ro.solvers.holds(model.pyomo), seed
