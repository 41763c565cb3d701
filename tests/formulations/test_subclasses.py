"""A user's changes to a model bind its plan, or are refused."""

from dataclasses import dataclass

import highspy
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunction

import remat_opt as ro
from remat_opt.formulations import (
    Adaptive,
    AdaptiveOffload,
    Checkmate,
    Formulation,
    Offload,
    Rounding,
    staged,
)
from remat_opt.solvers import SOLVERS
from remat_opt.solvers.highs import Highs
from tests.support.checks import need_solver
from tests.support.graphs import altered

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

CHAIN = altered(ro.examples.chain(4), page_in_time=0.75, page_out_time=0.75)


@pytest.fixture(params=SOLVERS)
def solver(request):
    need_solver(request.param)
    return request.param


def runs_of(result, node):
    return list(result.schedule).count(("compute", node))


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
