"""Deadlines and SIGTERM."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import remat_opt as ro
from remat_opt._support.clock import Clock, enforcing
from remat_opt.core.problem import Problem
from remat_opt.heuristics.greedy import evict_greedily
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


@pytest.mark.parametrize("solver", ["highs", "cbc", "scip"])
def test_sigterm_saves_the_best_plan_and_leaves_no_process(solver, tmp_path):
    need_solver(solver)
    plan = tmp_path / "plan.json"
    arguments = f"solve example:chain:30 --budget 6 --method checkmate --solver {solver} --time-limit 3000"
    command = [sys.executable, "-c", ANNOUNCED, *arguments.split(), "--output", plan]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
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
