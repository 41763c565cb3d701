"""Deadlines and SIGTERM."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pyomo import opt

import remat_opt as ro
from remat_opt._support.clock import Clock, enforcing
from remat_opt.core.problem import Problem
from remat_opt.formulations.merged import model as merged_model
from remat_opt.heuristics.greedy import evict_greedily
from remat_opt.solvers import Solver, cbc, through_pyomo
from remat_opt.studies import largest_batch
from remat_opt.studies.largest_batch import _at_batch, _base_peaks
from tests.support.checks import need_solver
from tests.support.graphs import random_graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# The command line, which says when it calls a solver.
ANNOUNCED = """
from remat_opt.cli import main
from remat_opt.solvers import Solver
solve = Solver.solve
Solver.solve = lambda *arguments: print("solving", flush=True) or solve(*arguments)
main()
"""


def in_session(leader):
    """The living processes."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        found += [path.parent.name] * (int(session) == leader and state != "Z")
    return found


def test_eviction_gives_up_once_the_solve_is_over():
    problem, clock = Problem(ro.examples.chain(20_000), 10_000), Clock()
    with enforcing(clock):
        assert evict_greedily(problem) is not None
        clock.interrupt()
        assert evict_greedily(problem) is None


def test_a_scaled_graph_equals_one_built_with_every_check():
    for seed in range(30):
        graph = random_graph(seed, paging=True)
        scaled = _at_batch(graph, 7, 3)
        rebuilt = ro.Graph.from_networkx(scaled.to_networkx())
        assert (scaled, scaled.base_cost, scaled.base_peak) == (rebuilt, rebuilt.base_cost, rebuilt.base_peak)
        assert _base_peaks(graph, 3)(7) == rebuilt.base_peak != graph.base_peak


@pytest.mark.parametrize(
    ("solver", "on_sigint"),  # a shell's background job ignores SIGINT
    [("highs", "SIG_IGN"), ("cbc", "SIG_IGN"), ("scip", "SIG_IGN"), ("scip", "default_int_handler")],
)
def test_sigterm_saves_the_best_plan_and_leaves_no_process(solver, on_sigint, tmp_path):
    need_solver(solver)
    plan = tmp_path / "plan.json"
    arguments = f"solve example:chain:30 --budget 6 --method checkmate --solver {solver} --time-limit 3000"
    program = f"import signal; signal.signal(signal.SIGINT, signal.{on_sigint})" + ANNOUNCED
    command = [sys.executable, "-c", program, *arguments.split(), "--output", plan]
    (scratch := tmp_path / "scratch").mkdir()
    apart = {"env": os.environ | {"TMPDIR": str(scratch)}, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **apart) as process:
        try:
            assert process.stdout.readline() == "solving\n"
            time.sleep(1.5)
            process.terminate()
            assert process.wait(60) == 0
            assert in_session(process.pid) == []
        finally:
            for pid in in_session(process.pid):
                os.kill(int(pid), signal.SIGKILL)
    saved = ro.read_plan(plan)
    assert (saved.status, saved.interrupted) == ("feasible", True)
    assert list(scratch.iterdir()) == []


def test_a_deadline_that_passes_while_a_solution_is_read_is_no_solver_error(monkeypatch):
    need_solver("cbc")
    solve, load = Solver.solve, through_pyomo._load
    clocks = []
    monkeypatch.setattr(
        Solver, "solve", lambda s, m, request: clocks.append(request.clock) or solve(s, m, request)
    )
    monkeypatch.setattr(through_pyomo, "_load", lambda *given: clocks[-1].settle() or load(*given))
    monkeypatch.setattr(cbc.Cbc, "read_ending", lambda *_: opt.TerminationCondition.maxTimeLimit)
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


def test_a_largest_batch_says_that_it_was_interrupted(monkeypatch):
    calls = []

    def scale_or_stop(graph, batch, measured_at):
        calls.append(batch)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return _at_batch(graph, batch, measured_at)

    monkeypatch.setattr(largest_batch, "_at_batch", scale_or_stop)
    plan = ro.max_batch("example:chain:8", 100).plan
    assert (plan.interrupted, plan.message.startswith("Interrupted.")) == (True, True)


def test_a_pool_can_still_terminate_a_worker_that_solves():
    code = """
import multiprocessing, remat_opt as ro
started = multiprocessing.Event()
def work():
    ro.solve("example:chain:200", 12, time_limit=3000, progress=lambda _: started.set())
    print("carried on")
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start(), started.wait(), worker.terminate(), worker.join()
print(worker.exitcode)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == "-15\n"


def test_a_programs_own_handler_is_left_alone():
    seen, own = [], lambda *_: None
    previous = signal.signal(signal.SIGTERM, own)
    try:
        ro.solve("example:chain:4", 4, progress=lambda _: seen.append(signal.getsignal(signal.SIGTERM)))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert set(seen) == {own}
    ro.solve("example:chain:4", 4)
    assert signal.getsignal(signal.SIGTERM) is previous
