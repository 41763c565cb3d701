"""A result says exactly which schedules its proof covers, and no shortcut or solver can make it say more."""

import json
import math
from dataclasses import dataclass, replace

import highspy
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunction

import remat_opt as ro
from remat_opt.core.problem import Problem
from remat_opt.encodings.classes import class_of
from remat_opt.formulations import (
    Adaptive,
    AdaptiveOffload,
    Checkmate,
    Formulation,
    Offload,
    Rounding,
    staged,
)
from remat_opt.methods.table import METHODS
from remat_opt.solvers import SOLVERS
from remat_opt.solvers.highs import Highs
from tests.support.checks import assert_consistent, need_solver
from tests.support.graphs import altered, random_case, small, wide_case
from tests.support.oracle import optimum, staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

CHAIN = altered(ro.examples.chain(4), page_in_time=0.75, page_out_time=0.75)


@pytest.fixture(params=SOLVERS)
def solver(request):
    need_solver(request.param)
    return request.param


def runs_of(result, node):
    return list(result.schedule).count(("compute", node))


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


@dataclass(frozen=True, kw_only=True)
class LowAtFirst(Checkmate):
    def build(self, block, problem):
        super().build(block, problem)
        block.low = pyo.Constraint(
            [(t, k) for t, k in block.U if t <= 5], rule=lambda b, t, k: b.U[t, k] <= 4
        )


@dataclass(frozen=True, kw_only=True)
class FirstRunsOnce(Checkmate):
    def build(self, block, problem):
        super().build(block, problem)
        block.once = pyo.Constraint(expr=sum(block.R[t, k] for t, k in block.R if k == 0) == 1)


@dataclass(frozen=True, kw_only=True)
class FromParts(Checkmate):
    def build(self, block, problem):
        m = staged.StagedModel(block)
        staged.write_model(m)

        @m.constraint()
        def once():
            return sum(m.R[t, 0] for t in m.stages) == 1


def test_a_subclasses_row_binds_where_the_graph_fits_as_it_is():
    result = ro.solve("example:chain:4", "100%", LowAtFirst())
    assert (result.status, result.cost, result.peak_ram) == ("optimal", 11, 4)
    assert result.covers.constrained


def run_once(block):
    if block.component("once") is not None:
        return False
    block.once = pyo.Constraint(expr=sum(block.R[t, k] for t, k in block.R if k == 0) == 1)
    return True


class InOurFolder(FirstRunsOnce):
    __module__ = "remat_opt.formulations.mine"

    def build(self, block, problem):
        super().build(block, problem)


class BehindOffload(Offload, FirstRunsOnce):
    pages = False


class InRefine(Checkmate):
    def refine(self, block, problem, replay):
        return run_once(block)


class InNextRound(Checkmate):
    def next_round(self, block):
        run_once(block)
        return super().next_round(block)


class InALoop(Checkmate):
    def build(self, block, problem):
        super().build(block, problem)
        m = staged.StagedModel.of(block)
        for k in (0, 3):

            @m.constraint()
            def once(k=k):
                return sum(m.R[t, k] for t in m.stages) == 1


@pytest.mark.parametrize(
    "form", [FirstRunsOnce, FromParts, InOurFolder, BehindOffload, InRefine, InNextRound, InALoop]
)
@pytest.mark.parametrize("order", ["given", "list"])
def test_a_subclasses_row_binds_against_a_cheaper_warm_start(form, order):
    start = ro.solve("example:chain:4", 4)
    assert (start.cost, runs_of(start, 0)) == (11, 2)
    result = ro.solve("example:chain:4", 4, form(), warm_start=start.schedule, order=order)
    assert (result.cost, runs_of(result, 0), result.covers.constrained) == (12, 1, True)


def test_a_warm_start_that_keeps_a_users_rows_is_the_fallback(monkeypatch):
    start = ro.solve("example:chain:4", 4, FirstRunsOnce())
    monkeypatch.setattr(Highs, "solve", lambda *_: ro.solvers.Outcome())
    result = ro.solve("example:chain:4", 4, FirstRunsOnce(), warm_start=start.schedule)
    assert (result.status, result.cost, result.found_by) == ("feasible", 12, "warm start")


class KeepLittle(Checkmate):
    def build(self, block, problem):
        super().build(block, problem)
        block.cost.expr = sum(block.S.values())


class OtherCosts(Checkmate):
    def build(self, block, problem):
        staged.write_model(staged.StagedModel(block), compute_costs=[9, 5, 1, 1, 1, 1, 1, 1, 1])


@pytest.mark.parametrize("form", [KeepLittle, OtherCosts])
def test_a_subclasses_objective_gives_no_bound(form):
    result = ro.solve("example:chain:4", 5, form())
    assert (result.status, result.lower_bound, result.found_by) == ("feasible", None, "checkmate")


@pytest.mark.parametrize("base", [Adaptive, AdaptiveOffload, Rounding])
@pytest.mark.parametrize("budget", [4, "100%"])
def test_a_subclasses_row_on_a_relaxation_is_refused(base, budget):
    class Capped(base):
        def build(self, block, problem):
            super().build(block, problem)
            block.cap = pyo.Constraint(expr=sum(block.R.values()) <= 20)

    with pytest.raises(ro.OptionError, match="in a subclass"):
        ro.solve(CHAIN, budget, Capped())


@pytest.mark.parametrize("base", [Adaptive, Checkmate, Offload, Rounding])
def test_a_subclass_that_only_reports_solves_like_its_base(base):
    class Watching(base):
        def build(self, block, problem):
            super().build(block, problem)
            block.runs = pyo.Expression(expr=sum(block.R.values()))

    ours, theirs = (ro.solve(CHAIN, 3, form()) for form in (Watching, base))
    assert (ours.status, ours.cost, ours.lower_bound) == (theirs.status, theirs.cost, theirs.lower_bound)


def test_a_model_written_from_scratch_takes_no_plan_that_it_cannot_vouch_for():
    class KeepLast(Formulation):
        bound_class = None

        def build(self, block, problem):
            block.x = pyo.Var(bounds=(0, 1))
            block.cost = pyo.Objective(expr=block.x)

        def decode(self, block, problem):
            return ro.solve(problem.graph, problem.budget, "keep-last").schedule

    start = ro.solve(CHAIN, 4).schedule
    assert ro.solve(CHAIN, 4, KeepLast(), warm_start=start).found_by == "custom"


def test_the_limited_first_solve_is_not_exported_and_comes_back_each_time(tmp_path):
    graph = ro.examples.chain(8)
    model = ro.build_model(graph, 5, Checkmate(first_solve_within=ro.solve(graph, 3).schedule, bare=True))
    for _ in range(2):
        model.write(tmp_path / "model.mps")
        highs = highspy.Highs()
        highs.readModel(str(tmp_path / "model.mps"))
        highs.run()
        assert highs.getObjectiveValue() == pytest.approx(22)
        seen = []
        result = model.solve(progress=seen.append)
        assert (result.cost, result.stats["rounds"], result.covers.constrained) == (22, 2, False)
        assert seen[0].cost > 22


def test_the_limit_of_a_first_solve_is_lifted_whatever_refine_does():
    class Again(Checkmate):
        def refine(self, block, problem, replay):
            return block.context.round == 0

    graph = ro.examples.chain(8)
    assert ro.solve(graph, 5, Again(first_solve_within=ro.solve(graph, 3).schedule)).lower_bound == 22


def test_a_disjunction_is_refused_until_it_is_rows(solver):
    model = ro.build_model("example:chain:4", 4, "checkmate")
    runs = sum(model.pyomo.R[t, k] for t, k in model.pyomo.R if k == 0)
    model.pyomo.either = Disjunction(expr=[[runs <= 1], [runs >= 9]])
    with pytest.raises(ro.SolverError, match="Disjunction"):
        model.solve(solver)
    pyo.TransformationFactory("gdp.bigm").apply_to(model.pyomo)
    assert model.solve(solver).cost == 12


def test_a_refused_change_stays_refused():
    model = ro.build_model("example:chain:4", 4, "rounding")
    model.pyomo.U.setub(3)
    for _ in range(2):
        with pytest.raises(ro.OptionError, match="would not bind"):
            model.solve()


def test_a_solve_that_fails_leaves_the_true_model():
    graph = ro.examples.chain(8)
    model = ro.build_model(graph, 5, Checkmate(first_solve_within=ro.solve(graph, 3).schedule, bare=True))
    rows = model.pyomo.nconstraints()
    with pytest.raises(ZeroDivisionError):
        model.solve(progress=lambda _: 1 / 0)
    assert model.pyomo.nconstraints() == rows


CUTOFFS = {
    "highs": "objective_bound",
    "cbc": "cutoff",
    "gurobi": "Cutoff",
    "cplex": "mip_tolerances_uppercutoff",
    "xpress": "mipabscutoff",
}


@pytest.mark.parametrize("name", CUTOFFS)
@pytest.mark.parametrize("warm", [False, True])
def test_a_raw_cutoff_proves_nothing(name, warm):
    need_solver(name)
    start = ro.solve("example:chain:4", 3).schedule if warm else None
    result = ro.solve(
        "example:chain:4", 4, "checkmate", solver=name, options={CUTOFFS[name]: 1.0}, warm_start=start
    )
    assert result.status in ("feasible", "no_solution")
    assert (result.lower_bound, "No staged" in result.message) == (9, False)
    assert "raw options" in result.message


def test_infeasible_under_an_unknown_raw_option_is_checked_without_it(monkeypatch):
    solve = Highs.solve
    monkeypatch.setattr(
        Highs,
        "solve",
        lambda self, model, request: (
            ro.solvers.Outcome(finished=True, bound=math.inf)
            if request.options
            else solve(self, model, request)
        ),
    )
    assert ro.solve("example:chain:4", 4, "checkmate", options={"presolve": "off"}).cost == 11


@pytest.mark.parametrize("own_tolerance", [False, True])
def test_a_budget_that_is_met_to_the_byte_among_sizes_of_nine_magnitudes(solver, own_tolerance, monkeypatch):
    if (
        own_tolerance and solver == "scip"
    ):  # so that only the second solve stands between it and a false claim
        monkeypatch.setattr(SOLVERS[solver], "defaults", {})
    facts = [(7e-5, 13342), (0.085, 109011511), (8840, 2416014553), (5354, 79259), (379, 46552), (159, 25)]
    facts += [(0.03, 7175774), (0.008, 8)]
    nodes = [ro.Node(k, *fact, output=k in (1, 2, 7), recomputable=k != 6) for k, fact in enumerate(facts)]
    edges = [(0, 1), (1, 2), (2, 3), (2, 4), (3, 4), (2, 5), (4, 5), (1, 6), (5, 6), (0, 7), (6, 7)]
    cases = [(ro.Graph(nodes, edges), 109011511 + 2416014553 + 8), *map(wide_case, range(200, 215))]
    for graph, budget in cases:
        result, truth = (
            ro.solve(graph, budget, Checkmate(bare=True), solver=solver),
            staged_optimum(graph, budget),
        )
        assert assert_consistent(graph, result, truth) == (truth < math.inf)


def with_a_binary_of_the_users(budget):
    model = ro.build_model("example:chain:8", budget, "checkmate")
    block = model.pyomo
    block.reruns = pyo.Var(range(8), within=pyo.Binary)
    block.unused = pyo.Var(within=pyo.Binary)
    block.link = pyo.Constraint(
        [(t, k) for t, k in block.R if k < min(t, 8)], rule=lambda b, t, k: b.R[t, k] <= b.reruns[k]
    )
    return model


def test_a_warm_start_that_leaves_out_a_users_binary(solver):
    if "warm_start" in SOLVERS[solver].controls:
        result = with_a_binary_of_the_users(6).solve(
            solver, warm_start=ro.solve("example:chain:8", 3).schedule
        )
    else:
        result = with_a_binary_of_the_users(6).solve(solver)
    assert (result.status, result.cost, result.lower_bound) == ("optimal", 21, 21)


def test_highs_is_never_given_a_partial_start(monkeypatch):
    """It would search for the missing values first, and report that search's bound as the model's."""
    starts, set_solution = [], highspy.Highs.setSolution
    start = ro.solve("example:chain:8", 3).schedule

    def record(highs, count, *arrays):
        starts.append(count == highs.getNumCol())
        return set_solution(highs, count, *arrays)

    monkeypatch.setattr(highspy.Highs, "setSolution", record)
    with_a_binary_of_the_users(4).solve(warm_start=start, work_limit=0.01)
    assert starts == [True]


def test_cplex_infeasible_or_unbounded_is_infeasible(monkeypatch):
    need_solver("cplex")
    from cplex._internal._subinterfaces import SolutionInterface

    get_status = SolutionInterface.get_status
    monkeypatch.setattr(
        SolutionInterface, "get_status", lambda self: {103: 119}.get(s := get_status(self), s)
    )
    graph = small({"a": 3, "b": 3, "c": 3, "d": 1, "e": 2}, {"c": "a", "d": "ab", "e": "bcd"})
    assert "No staged schedule" in ro.solve(graph, 9, "checkmate", solver="cplex").message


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
