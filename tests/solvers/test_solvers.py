import math
from dataclasses import dataclass
from types import SimpleNamespace

import highspy
import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.common.factory import SolverFactory

import remat_opt as ro
from remat_opt._support.clock import Clock
from remat_opt.formulations import Checkmate
from remat_opt.formulations.staged import require_inputs
from remat_opt.solvers import SOLVERS, Request
from tests.support.checks import assert_consistent, need_solver
from tests.support.graphs import random_case, small
from tests.support.oracle import staged_optimum

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

OPEN_SOLVERS = ["highs", "scip", "cbc", "glpk"]
METHODS = ["adaptive", "checkmate"]


@pytest.fixture(params=SOLVERS)
def solver(request):
    need_solver(request.param)
    return request.param


@pytest.mark.parametrize("method", METHODS)
def test_every_solver_proves_the_optimum_quietly(solver, method, capfd):
    result = ro.solve("example:chain:4", 4, method, solver=solver, time_limit=30, gap=0, seed=7)
    assert (result.status, result.cost, result.lower_bound, result.solver) == ("optimal", 11, 11, solver)
    assert capfd.readouterr() == ("", "")


def test_every_solver_proves_that_no_staged_schedule_exists(solver):
    graph = small({"a": 3, "b": 3, "c": 3, "d": 1, "e": 2}, {"c": "a", "d": "ab", "e": "bcd"})
    assert "No staged schedule" in ro.solve(graph, 9, "checkmate", solver=solver).message


def test_every_solver_copes_with_mixed_magnitudes(solver):
    for seed in range(25):
        graph, budget = random_case(seed)
        truth = staged_optimum(graph, budget)
        result = ro.solve(graph, budget, Checkmate(bare=True), solver=solver)
        assert assert_consistent(graph, result, truth) == (truth < math.inf), seed


@pytest.mark.parametrize("control", ["threads", "warm_start", "work_limit"])
def test_a_control_is_honoured_or_refused(solver, control):
    value = {"threads": 2, "warm_start": ro.solve("example:chain:4", 3).schedule, "work_limit": 5}[control]
    model = ro.build_model("example:chain:4", 4, "checkmate")
    if solver == "glpk":
        with pytest.raises(ro.OptionError, match=control):
            model.solve(solver, **{control: value})
    else:
        assert model.solve(solver, **{control: value}).cost == 11


def test_a_misspelt_raw_option_is_an_error(solver):
    with pytest.raises(ro.RematError):
        ro.solve("example:chain:4", 4, "checkmate", solver=solver, options={"nosuchoption": 1})


def test_a_wide_gap_keeps_the_bound_true(solver):
    result = ro.solve("example:chain:6", 3, "checkmate", solver=solver, gap=0.6)
    assert result.lower_bound <= staged_optimum(ro.examples.chain(6), 3) <= result.cost


@pytest.mark.parametrize("name", OPEN_SOLVERS)
def test_open_solvers_agree_on_unet(name):
    need_solver(name)
    ours, theirs = (ro.solve("example:unet", "70%", solver=solver) for solver in ("highs", name))
    assert (theirs.status, theirs.solver) == ("optimal", name)
    assert theirs.cost == pytest.approx(ours.cost, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("highs", {"time_limit": 1e-9}),
        ("scip", {"limits/time": 0}),
        ("cbc", {"sec": 1e-9}),
        ("glpk", {"tmlim": 0}),
    ],
)
def test_a_solver_that_is_stopped_proves_nothing(name, limit):
    need_solver(name)
    result = ro.solve("example:chain:8", 4, "checkmate", solver=name, options=limit)
    assert "No staged" not in result.message
    assert result.lower_bound <= 26
    assert result.status != "optimal" or result.cost == 26


def test_cbc_is_not_believed_at_its_time_limit():
    cbc = SimpleNamespace(_log="")
    endings = [SOLVERS["cbc"].read_ending("infeasible", cbc, timed_out) for timed_out in (False, True)]
    assert endings == ["infeasible", "unknown"]


LICENCE_MESSAGES = {
    "gurobi": "Model too large for size-limited license; visit the website for more information",
    "cplex": "CPLEX Error  1016: Community Edition. Problem size limits exceeded.",
    "xpress": "?120 Error: Problem has too many rows and columns. The maximum is 5000",
}


@pytest.fixture
def small_licences(monkeypatch):
    """The commercial solvers are installed, and refuse every model in their own words."""

    def refuse(adapter, *_):
        raise RuntimeError(LICENCE_MESSAGES[adapter.name])

    for name in LICENCE_MESSAGES:
        monkeypatch.setattr(type(SOLVERS[name]), "installed", True)
        monkeypatch.setattr(type(SOLVERS[name]), "call", refuse)


@pytest.mark.parametrize("name", LICENCE_MESSAGES)
@pytest.mark.usefixtures("small_licences")
def test_a_licence_limit_is_a_plain_message(name):
    with pytest.raises(ro.SolverError, match=f"licence of '{name}'"):
        ro.solve("example:chain:4", 4, "checkmate", solver=name)


@pytest.mark.usefixtures("small_licences")
def test_auto_passes_over_licences_that_are_too_small():
    result = ro.solve("example:chain:4", 4, "checkmate", solver="auto")
    assert (result.status, result.cost, result.solver) == ("optimal", 11, "highs")


def test_a_missing_solver_says_how_to_install_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ro.SolverError, match="apt-get install coinor-cbc"):
        ro.solve("example:chain:4", 100, solver="cbc")


@pytest.mark.parametrize(
    "make", [lambda: "appsi_highs", lambda: SolverFactory("highs"), lambda: pyo.SolverFactory("highs")]
)
def test_other_pyomo_solvers_by_name_or_object(make):
    result = ro.solve("example:chain:4", 4, "checkmate", solver=make(), time_limit=30)
    assert (result.status, result.cost) == ("optimal", 11)


def test_a_solver_with_unknown_options_loses_no_limit_silently():
    class Stranger:
        name = "stranger"

        def available(self, exception_flag):
            return True

        def solve(self, model, **options):
            return pyo.SolverFactory("appsi_highs").solve(model, **options)

    with pytest.raises(ro.OptionError, match="time_limit"):
        ro.solve("example:chain:4", 4, solver=Stranger(), time_limit=5)
    with pytest.warns(UserWarning, match="time_limit"):
        assert ro.solve("example:chain:4", 4, "checkmate", solver=Stranger()).cost == 11


def test_highs_survives_a_change_of_threads():
    assert [ro.solve("example:chain:4", 4, "checkmate", threads=n).cost for n in (2, 1, 2)] == [11] * 3


def test_an_invalid_warm_start_is_refused():
    with pytest.raises(ro.PlanError, match="over the budget"):
        ro.solve("example:chain:4", 4, warm_start=ro.solve("example:chain:4", 6).schedule)


@pytest.mark.parametrize(
    ("name", "option"),
    [("cbc", "allowableGap"), ("cbc", "dualTolerance"), ("cplex", "mip_tolerances_absmipgap")],
)
def test_a_raw_tolerance_cannot_fake_a_bound(name, option):
    need_solver(name)
    assert ro.solve("example:chain:8", 4, "checkmate", solver=name, options={option: 20}).lower_bound <= 26


def test_a_deadline_during_the_build_is_quiet_and_keeps_the_warm_start(capfd, caplog, monkeypatch):
    def require_inputs_too_late(m):
        m.context.clock._deadline = 0
        require_inputs(m)

    start = ro.solve("example:chain:8", 4, "checkmate")
    monkeypatch.setattr("remat_opt.formulations.staged.rows.require_inputs", require_inputs_too_late)
    result = ro.solve("example:chain:8", 4, Checkmate(bare=True), warm_start=start.schedule)
    assert (result.status, result.cost, result.found_by, result.stats["rounds"]) == (
        "feasible",
        26,
        "warm start",
        0,
    )
    assert (capfd.readouterr(), caplog.text) == (("", ""), "")


@dataclass(frozen=True)
class Mistaken(ro.formulations.Formulation):
    name = "mistaken"
    is_unbounded: bool = False

    def build(self, block, problem):
        block.x, block.y = pyo.Var(within=pyo.Binary), pyo.Var()
        block.row = pyo.Constraint(expr=block.x >= (block.y if self.is_unbounded else 2))
        block.cost = pyo.Objective(expr=block.x + block.y if self.is_unbounded else block.x)

    def decode(self, block, problem):
        return []


@pytest.mark.parametrize("verdict", ["infeasible", "unbounded"])
def test_a_solvers_verdict_on_ones_own_model_is_passed_on(solver, verdict):
    model = ro.build_model("example:chain:8", "80%", Mistaken(verdict == "unbounded"))
    result = model.solve(solver)
    assert result.status == "no_solution"
    assert result.message.startswith(f"The solver {solver!r} finds the model")
    assert verdict in result.message
    assert "takes any size" not in result.message
    assert ("unbounded" in result.message) == (verdict == "unbounded")
    if verdict == "infeasible":
        assert model.relax(solver).status == "infeasible"
    else:
        with pytest.raises(ro.SolverError, match="unbounded"):
            model.relax(solver)


def test_an_unbounded_objective_proves_nothing_about_schedules(solver):
    model = ro.build_model("example:chain:4", 4, "checkmate")
    block = model.pyomo
    block.credit = pyo.Var(within=pyo.NonNegativeReals)
    next(block.component_data_objects(pyo.Objective)).expr -= block.credit
    message = model.solve(solver).message
    assert "unbounded" in message
    assert "No staged schedule" not in message


@pytest.mark.parametrize("unit", [1e-12, 1, 2e15, 1e30])
def test_a_row_means_the_same_in_any_unit(unit):
    def limited(unit):
        model = ro.build_model("example:chain:6", 4, "checkmate")
        runs = sum(x for x in model.pyomo.R.values() if not x.fixed)
        model.pyomo.many = pyo.Constraint(expr=unit * runs >= unit * 9)
        return model

    plain, scaled = limited(1), limited(unit)
    assert scaled.solve().cost == plain.solve().cost > ro.solve("example:chain:6", 4, "checkmate").cost
    assert scaled.relax().duals["many"] * unit == pytest.approx(plain.relax().duals["many"])


@pytest.mark.parametrize(("weight", "cause"), [(math.nan, "not a finite number"), (1e-10, "so small")])
def test_a_row_that_highs_would_misread_is_refused_by_name(weight, cause):
    model = ro.build_model("example:chain:4", 4, "checkmate")
    block = model.pyomo
    block.flag, block.size = pyo.Var(within=pyo.Binary), pyo.Var(bounds=(0, 1e12))
    block.mine = pyo.Constraint(expr=block.flag + weight * block.size >= 2)
    with pytest.raises(ro.SolverError, match=f"mine has .*{cause}"):
        model.solve()


@pytest.mark.parametrize("place", ["weight", "offset", "parameter"])
def test_a_row_with_nan_is_refused_by_name(solver, place):
    model = ro.build_model("example:chain:4", 4, "checkmate")
    block = model.pyomo
    block.flag = pyo.Var(within=pyo.Binary)
    block.price = pyo.Param(initialize=math.nan, mutable=True, within=pyo.Any)
    weight, offset = {"weight": (math.nan, 0), "offset": (1, math.nan), "parameter": (block.price, 0)}[place]
    block.mine = pyo.Constraint(expr=weight * block.flag + offset >= 1)
    for run in (model.solve, model.relax):
        with pytest.raises(ro.SolverError, match=r"mine has .*not a finite number"):
            run(solver)


def test_a_model_without_an_objective_is_refused(solver):
    model = ro.build_model("example:chain:8", "80%", Mistaken(is_unbounded=True))
    model.pyomo.cost.deactivate()
    with pytest.raises(ro.SolverError, match="0 active objectives"):
        model.solve(solver)


def test_a_failure_of_the_solver_is_named_and_proves_nothing(monkeypatch):
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda _: highspy.HighsModelStatus.kSolveError)
    result = ro.solve("example:chain:8", 4, "checkmate")
    assert (result.status, result.lower_bound) == ("feasible", ro.examples.chain(8).base_cost)
    assert "'highs' failed (Solve error)" in result.message


def test_controls_beyond_a_solvers_range_are_cut_to_it(solver):
    threads = {} if solver == "glpk" else {"threads": 128}
    result = ro.solve(
        "example:chain:4", 4, "checkmate", solver=solver, time_limit=1e30, seed=2**31 - 2, **threads
    )
    assert (result.status, result.cost) == ("optimal", 11)


def test_cbc_is_never_seeded_by_the_time_of_day():
    seeds = [
        SOLVERS["cbc"].options_for(Request(clock=Clock(), gap=0, seed=n), 1)["randomCbcSeed"]
        for n in range(3)
    ]
    assert len(set(seeds) - {0}) == 3


def test_a_seed_varies_glpks_search_repeatably():
    need_solver("glpk")

    def plan(seed):
        method = Checkmate(bare=True)
        return tuple(ro.solve("example:chain:7", 4, method, solver="glpk", seed=seed, gap=0.5).schedule)

    plans = [plan(seed) for seed in range(4)]
    assert len(set(plans)) > 1
    assert plan(2) == plans[2]
