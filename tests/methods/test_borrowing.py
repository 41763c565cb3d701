"""The full models start from the adaptive one's plan and bound, and a user's rows still decide."""

import math
import random
from dataclasses import dataclass

import pyomo.environ as pyo
import pytest

import remat_opt as ro
from remat_opt.constraints import Keep, MaxReruns
from remat_opt.formulations import Checkmate, Offload, Rounding
from remat_opt.formulations.staged import StagedModel
from tests.support.checks import assert_consistent, assert_sound, need_solver
from tests.support.graphs import random_case
from tests.support.oracle import staged_optimum
from tests.support.rules import random_constraints


@pytest.mark.parametrize("form", [Checkmate, Offload, Rounding])
def test_no_borrowed_claim_contradicts_exhaustive_search(form):
    for seed in range(3000, 3040):
        graph, budget = random_case(seed, operations=(4, 7), paging=form is Offload)
        result, truth = ro.solve(graph, budget, form()), staged_optimum(graph, budget, paging=form is Offload)
        assert assert_consistent(graph, result, truth) == (truth < math.inf) or form is Rounding, seed


@pytest.mark.parametrize(
    ("name", "storage", "lender"), [("checkmate", None, "adaptive"), ("offload", "pcie", "adaptive-offload")]
)
def test_a_real_graph_is_proven_with_no_full_model(name, storage, lender):
    result = ro.solve("example:resnet50", "50%", name, storage=storage)
    assert (result.status, result.bound_by) == ("optimal", lender)
    assert result.found_by.startswith(lender)
    assert (result.bound_class, result.stats["rounds"]) == ("staged", 0)


@pytest.mark.parametrize("form", [Checkmate, Offload])
def test_nor_under_constraints(form):
    for seed in range(3100, 3140):
        graph, budget = random_case(seed, operations=(4, 6), paging=form is Offload)
        constraints, rules = random_constraints(graph, budget, seed)
        truth = staged_optimum(graph, budget, paging=form is Offload, rules=rules)
        assert_consistent(graph, ro.solve(graph, budget, form(), constraints=constraints), truth)


@pytest.mark.parametrize("solver", ["scip", "cbc"])
def test_the_users_solver_and_its_options_do_the_borrowed_solve(solver):
    need_solver(solver)
    assert ro.solve("example:chain:4", 4, "checkmate", solver=solver).solver == solver
    with pytest.raises(ro.RematError):
        ro.solve("example:chain:4", 4, "checkmate", solver=solver, options={"nosuchoption": 1})


def test_a_fixed_variable_binds_a_borrowed_plan():
    model = ro.build_model("example:chain:4", 100, "checkmate")
    model.pyomo.S[8, 3].fix(1)
    result = model.solve()
    assert 3 in ro.simulate(model.graph, result).resident_at(list(result.schedule).index(("compute", 7)))


def random_rows(m, seed):
    """Caps, bans, floors and fixed variables, on any stages and with weights of either sign."""
    rng = random.Random(seed)
    reruns = [at for at in m.R if at[0] != at[1]]
    for number in range(rng.randint(1, 3)):
        family, indices = rng.choice([(m.R, reruns), (m.R, list(m.R)), (m.S, list(m.S))])
        items = sorted({item for _, item in indices})
        chosen = rng.sample(items, rng.randint(min(1, len(items)), min(3, len(items))))
        share, weights = rng.choice([1, 1, 0.6]), rng.choice([[1], [1, 2], [-1, 1, 2], [-1]])
        terms = [
            (rng.choice(weights), family[at]) for at in indices if at[1] in chosen and rng.random() < share
        ]
        limit = sum(min(w, 0) for w, _ in terms) + rng.choice([0, 0, 1, 2, 3])
        if terms and rng.random() < 0.15:
            terms[0][1].fixed or terms[0][1].fix(rng.randint(0, 1))
        elif terms:
            m.block.add_component(f"own_{number}", pyo.Constraint(expr=sum(w * x for w, x in terms) <= limit))


@pytest.mark.parametrize("form", [Checkmate, Offload])
@pytest.mark.parametrize("restricts", [False, True])
def test_random_rows_give_the_optimum_of_the_model_alone(form, restricts, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Variant(form):
        seed: int

        def build(self, block, problem):
            super().build(block, problem)
            random_rows(StagedModel.of(block), self.seed)

    if restricts:
        monkeypatch.setattr("remat_opt.formulations.staged.layout.MAX_WRITTEN_AT_ONCE", 0)
        monkeypatch.setattr("remat_opt.methods.restricting.MOST_FREE_RERUNS", 1)
    finders = set()
    for seed in range(100 * restricts, 100 * restricts + 60):
        graph, budget = random_case(seed, operations=(5, 7), paging=form is Offload)
        alone, result = (ro.solve(graph, budget, Variant(seed=seed, bare=bare)) for bare in (True, False))
        assert result.cost == (alone.cost and pytest.approx(alone.cost, rel=2e-4)), seed
        if result.cost is not None:
            assert_sound(graph, result)
            assert (result.status, result.lower_bound <= alone.cost * (1 + 1e-7)) == ("optimal", True), seed
        finders.add(result.found_by)
    assert form.name in finders
    assert any(str(x).startswith(("adaptive", "greedy")) for x in finders)


@pytest.fixture(scope="module")
def network():
    graph = ro.examples.load("edge-resnet")
    return graph, ro.simulate(graph, ro.solve(graph, "80%")).reruns


def test_a_cap_on_r_is_passed_on(network):
    graph, reruns = network
    most, model = sum(reruns.values()) - 1, ro.build_model(graph, "80%", "checkmate")
    model.pyomo.cap = pyo.Constraint(expr=sum(model.pyomo.R.values()) <= len(graph.operations) + most)
    result, truth = model.solve(), ro.solve(graph, "80%", constraints=[MaxReruns(most)])
    assert (result.status, result.bound_by, result.stats["rounds"]) == ("optimal", "adaptive", 0)
    assert result.cost == pytest.approx(truth.cost, rel=1e-4)
    assert pyo.value(model.pyomo.cap.body) <= len(graph.operations) + most


def test_rows_on_s_are_passed_on(network):
    graph, reruns = network
    node, model = max(reruns, key=graph.operation_index), ro.build_model(graph, "80%", "checkmate")
    last = max(graph.operation_index(v) for u, v in graph.edges if u == node)
    held = [x for (t, i), x in model.pyomo.S.items() if i == graph.tensor_index(node) and t <= last]
    model.pyomo.keep = pyo.Constraint(expr=sum(held) >= len(held))
    result, truth = model.solve(), ro.solve(graph, "80%", constraints=[Keep([node])])
    assert (result.status, result.stats["rounds"]) == ("optimal", 0)
    assert result.cost == pytest.approx(truth.cost, rel=1e-4)


def test_a_row_on_one_stage_is_met_by_the_restricted_model_which_leaves_nothing_fixed(network):
    graph, _ = network
    model = ro.build_model(graph, "80%", "checkmate")
    block, free = model.pyomo, model.solve()
    used = [x for (t, k), x in block.R.items() if t != k and x.value > 0.5]
    fixed = [x.name for x in block.component_data_objects(pyo.Var) if x.fixed]
    block.elsewhere = pyo.Constraint(expr=used[-1] == 0)
    result = model.solve(gap=0.01)
    assert (result.status, result.found_by, result.stats["rounds"]) == ("optimal", "checkmate", 1)
    assert (round(used[-1].value), result.cost >= free.lower_bound) == (0, True)
    assert fixed == [x.name for x in block.component_data_objects(pyo.Var) if x.fixed]


def test_bench_borrows_nothing_and_names_a_variant_by_its_options():
    table = ro.bench("example:chain:6", [4], ["checkmate", Rounding(samples=5, repair=False)], workers=1)
    assert [x.method for x in table] == ["checkmate", "rounding(samples=5, repair=False)"]
    assert [(x.plan.found_by, x.plan.bound_by) for x in table] == [("checkmate",) * 2, ("rounding",) * 2]
