"""The front over a range of budgets, against exhaustive search at each of them."""

import json
import math
import signal

import pytest

import remat_opt as ro
from remat_opt._support.clock import Clock
from remat_opt.api.solve import new_session
from remat_opt.constraints import MaxReruns
from remat_opt.formulations import Checkmate, staged
from tests.support import RELEASED
from tests.support.checks import assert_consistent, assert_sound, need_module
from tests.support.graphs import random_graph
from tests.support.oracle import optimum, staged_optimum
from tests.support.rules import random_constraints

NEAR = MaxReruns(10)  # which rules out the tight budgets, and so the slow ones


def budgets_to_check(front):
    """Both ends of every interval. The truth never rises, so it is pinned between them."""
    return sorted({end for x in front.intervals for end in (x.least, x.most)})


@pytest.mark.parametrize("seed", range(25))
def test_with_no_gap_it_equals_exhaustive_search_at_every_budget(seed):
    graph = random_graph(seed, operations=(6, 9))
    constraints, rules = random_constraints(graph, graph.base_peak, seed)
    options = {"rules": rules} if seed % 2 else {}
    front = ro.front(graph, 0, gap=0, constraints=constraints if options else None)
    assert front.gap < 1e-7
    for budget in budgets_to_check(front):
        truth = optimum(graph, budget, **options)
        assert assert_consistent(graph, result := front.at(budget), truth) == (truth < math.inf)
        assert result.status == ("optimal" if truth < math.inf else "infeasible")


@pytest.mark.parametrize(
    ("method", "solver"),
    [(Checkmate(borrow=False), None), ("rounding", None), ("greedy", None), (None, "auto")],
)
def test_any_method_gives_a_true_front(method, solver):
    graph = ro.examples.chain(5)
    front, truth = ro.front(graph, 1, method=method, solver=solver), staged_optimum if method else optimum
    for budget in range(1, graph.base_peak + 1):
        assert_consistent(graph, front.at(budget), truth(graph, budget))
    assert method == "greedy" or front.status == "optimal"


def test_paging_and_reordering_reach_the_solves():
    for seed in range(4):
        graph = random_graph(seed, operations=(5, 6), paging=True)
        for options, method in (({"paging": True}, "adaptive-offload"), ({"reorder": True}, None)):
            front = ro.front(graph, 0, method=method, gap=0, reorder="reorder" in options)
            for budget in budgets_to_check(front):
                truth = optimum(graph, budget, **options)
                assert assert_consistent(graph, front.at(budget), truth) == (truth < math.inf)


def test_a_row_that_depends_on_the_budget_holds_wherever_its_plan_is_given():
    class OneByteSpare(Checkmate):
        def build(self, block, problem):
            m = staged.StagedModel(block)
            m.budget -= 1 / m.scale.size
            staged.write_model(m)

    graph = ro.examples.chain(5)
    front = ro.front(graph, 4, graph.base_peak, OneByteSpare(), gap=0)
    for budget in range(4, graph.base_peak + 1):
        assert front.at(budget).cost == staged_optimum(graph, budget - 1)


@pytest.fixture(scope="module")
def mobilenet():
    return ro.front("example:mobilenet", "5%", "100%", gap=0.02, constraints=[NEAR])


def test_a_real_graph_is_within_the_gap_and_marks_what_cannot_be_met(mobilenet):
    graph, front = ro.examples.load("mobilenet"), mobilenet
    assert front.at("5%").status == front.at(front.none_fits_in).status == "infeasible"
    assert front.at("100%").overhead == 0
    for share in ("67%", "80%", "91%"):
        answer, exact = front.at(share), ro.solve(graph, share, constraints=[NEAR])
        assert_sound(graph, answer)
        assert answer.lower_bound <= exact.cost <= answer.cost <= exact.cost / 0.98
    assert front.plans[0].cost > front.knee.cost > front.plans[-1].cost


def test_with_no_time_it_claims_nothing():
    front = ro.front("example:unet", time_limit=0)
    assert (front.gap, front.none_fits_in, front.at("50%").status) == (1, None, "no_solution")
    assert "unknown" in str(front)


@pytest.mark.usefixtures("usual_handlers")
def test_progress_narrows_and_an_interrupt_keeps_the_front():
    gaps = []

    def note(front):
        gaps.append(front.gap)
        if len(gaps) == 5:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as stop:
        ro.front("example:mobilenet", "50%", gap=0, progress=note)
    assert gaps == sorted(gaps, reverse=True)
    assert (stop.value.result.interrupted, stop.value.result.gap) == (True, gaps[-1])


def test_it_is_saved_whole(mobilenet, tmp_path):
    mobilenet.save(tmp_path / "front.json")
    again = ro.read_front(tmp_path / "front.json")
    assert again == mobilenet
    assert again.records() == mobilenet.records()


def test_the_first_version_of_the_file_opens():
    front = ro.read_front(RELEASED / "front-v1.json")
    graph = ro.examples.chain(5)
    assert [front.at(x).cost or math.inf for x in range(1, 7)] == [optimum(graph, x) for x in range(1, 7)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.update(format="remat-opt-plan"), "Not a front"),
        (lambda x: x.update(version=2), "Upgrade"),
        (lambda x: x.pop("bounds"), "bounds"),
        (lambda x: x["plans"].reverse(), "do not rise"),
        (lambda x: x["plans"][0].update(budget=1), "not within"),
    ],
)
def test_a_damaged_file_is_refused(change, cause, mobilenet, tmp_path):
    change(record := mobilenet.to_dict())
    (tmp_path / "front.json").write_text(json.dumps(record))
    with pytest.raises(ro.PlanError, match=cause):
        ro.read_front(tmp_path / "front.json")


def test_solves_that_run_out_get_longer_before_they_get_many(monkeypatch):
    limits = []

    def fruitless(problem, method, settings, clock):
        limits.append(clock.remaining)
        if len(limits) == 20:
            raise RuntimeError("enough")
        return new_session(problem, method, settings, Clock(0))

    monkeypatch.setattr("remat_opt.studies.fronts.tracing.new_session", fruitless)
    monkeypatch.setattr(Clock, "ran_out", True)
    with pytest.raises(RuntimeError, match="enough"):
        ro.front("example:mobilenet", method=Checkmate(bare=True), time_limit=100)
    assert max(limits) > 2 * limits[0]


def test_a_budget_outside_the_range_and_a_range_upside_down_are_refused(mobilenet):
    with pytest.raises(ro.BudgetError, match="wider range"):
        mobilenet.at("1%")
    with pytest.raises(ro.BudgetError, match="is above"):
        ro.front("example:chain:4", "90%", "50%")


def test_the_plot_draws_both_staircases_and_the_knee(mobilenet):
    need_module("matplotlib")
    (axis,) = ro.plot.front(mobilenet).axes
    plans, bounds, knee = axis.lines
    assert plans.get_ydata()[-1] == bounds.get_ydata()[-1] == 0
    assert knee.get_ydata() == pytest.approx([100 * mobilenet.knee.overhead])
    assert "none fits" in axis.get_legend_handles_labels()[1]
