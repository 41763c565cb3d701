"""What the engine promises to any method, and to the program round it."""

import gc
import logging
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import remat_opt as ro
from remat_opt.core.bound import Bound, ScheduleClass
from remat_opt.engine.method import Method
from remat_opt.solvers import SOLVERS
from remat_opt.solvers.highs import Highs
from tests.support.checks import need_solver

CHAIN = "example:chain:4"


class Scripted(Method):
    name = "scripted"
    bound_class = "given-order"

    def __init__(self, script):
        self.script = script

    def run(self, session):
        self.script(session)


@pytest.mark.parametrize(
    ("covers", "status"),
    [
        (ScheduleClass(), "optimal"),
        (ScheduleClass(order="given-order", paging=False), "optimal"),
        (ScheduleClass(order="staged"), "feasible"),
        (ScheduleClass(reruns=False), "feasible"),
        (ScheduleClass(constrained=True), "feasible"),
    ],
)
def test_only_a_bound_on_the_whole_class_makes_a_plan_optimal(covers, status):
    plan = ro.solve(CHAIN, 4).schedule

    def script(session):
        session.offer(plan, "script")
        session.prove(Bound(11, covers, "script"))

    assert ro.solve(CHAIN, 4, Scripted(script)).status == status


def test_a_new_solver_is_one_class_and_one_line(monkeypatch):
    class Mine(Highs):
        name = "mine"

    monkeypatch.setitem(SOLVERS, "mine", Mine())
    result = ro.solve(CHAIN, 4, "checkmate", solver="mine")
    assert (result.cost, result.solver) == (11, "mine")


def test_a_thread_that_outlives_the_solve_is_not_heard():
    dear, cheap = (ro.solve(CHAIN, budget).schedule for budget in (3, 4))
    seen, sessions = [], []
    started, returned, late = threading.Event(), threading.Event(), threading.Event()

    def straggle():
        started.set()
        returned.wait()
        sessions[0].offer(cheap, "late")
        sessions[0].stats["late"] = True
        late.set()

    def script(session):
        sessions.append(session)
        with session.running_beside([straggle]):
            started.wait()
            session.offer(dear, "script")

    result = ro.solve(CHAIN, 4, Scripted(script), progress=seen.append)
    returned.set()
    assert late.wait(60)
    assert (result.cost, result.stats, sessions[0].incumbent.cost) == (15, {}, 15)
    assert [step.cost for step in seen] == [15]


def test_a_callback_holds_up_no_other_thread_and_is_called_in_order():
    plans, seen, sessions = [ro.solve(CHAIN, budget).schedule for budget in (3, 4)], [], []

    def progress(step):
        if not seen:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(sessions[0].offer, plans[1], "other thread").result(60)
        seen.append(step.cost)

    def script(session):
        sessions.append(session)
        session.offer(plans[0], "script")

    assert ro.solve(CHAIN, 4, Scripted(script), progress=progress).cost == 11
    assert seen == [15, 11]


def test_a_callback_may_use_the_model_from_another_thread(tmp_path):
    model, costs = ro.build_model(CHAIN, 4, "checkmate"), []

    def use():
        model.write(tmp_path / "model.lp")
        costs.append(model.solve().cost)

    with ThreadPoolExecutor(1) as pool:
        assert model.solve(progress=lambda _: pool.submit(use).result(60)).cost == 11
    assert set(costs) == {11}


def test_a_callback_cannot_solve_the_block_that_the_user_holds():
    model = ro.build_model(CHAIN, 4, "checkmate")
    block = model.pyomo
    assert model.solve(progress=lambda _: model.pyomo is block or 1 / 0).cost == 11
    with pytest.raises(ro.OptionError, match="another model"):
        model.solve(progress=lambda _: model.solve())


def test_the_block_that_one_thread_is_building_is_the_one_that_is_solved():
    building, other_call = threading.Event(), threading.Event()

    class Slow(ro.formulations.Checkmate):
        def build(self, block, problem):
            building.set()
            other_call.wait(0.5)
            super().build(block, problem)

    model = ro.build_model(CHAIN, 4, Slow())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(lambda: model.pyomo)
        building.wait()
        assert model.pyomo is first.result()


def test_a_schedule_that_cannot_run_is_blamed_and_not_the_budget():
    result = ro.solve(CHAIN, 100, Scripted(lambda session: session.offer([("compute", 1)], "script")))
    assert "its input 0 is not resident" in result.message


@pytest.mark.parametrize("solver", ["highs", "cbc"])
def test_nothing_in_the_process_is_altered(solver):
    need_solver(solver)

    def state():
        return (
            gc.isenabled(),
            list(warnings.filters),
            logging.getLogger("pyomo.core").filters[:],
            dict(os.environ),
        )

    class Watching(ro.formulations.Checkmate):
        def build(self, block, problem):
            during.append(state())
            super().build(block, problem)

    ro.solve(CHAIN, 4, "checkmate", solver=solver)  # imports may add warning filters
    before, during = state(), []
    ro.solve(CHAIN, 4, Watching(), solver=solver, progress=lambda _: during.append(state()))
    assert len(during) > 1
    assert all(seen == before for seen in [*during, state()])
    assert before[2] == []
