"""Ctrl-C and SIGTERM."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import remat_opt as ro
from remat_opt._support import signals
from remat_opt.solvers import SOLVERS
from remat_opt.studies import probing
from tests.support.checks import need_solver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

HARD = "example:chain:200", 12  # far from proven after minutes


pytestmark = pytest.mark.usefixtures("usual_handlers")


def in_session(leader):
    """The living processes."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        found += [int(path.parent.name)] * (int(session) == leader and state != "Z")
    return found


@contextmanager
def started(program, *arguments, scratch):
    """A program that has printed its first line. It must leave no process and no temporary file."""
    (scratch := scratch / "scratch").mkdir()
    apart = {"env": os.environ | {"TMPDIR": str(scratch)}, "start_new_session": True}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **apart
    ) as process:
        try:
            assert process.stdout.readline()
            yield process
            for _ in range(100):  # loky's tracker of resources ends a little after its parent
                time.sleep(0.1 * bool(in_session(process.pid)))
            assert (in_session(process.pid), list(scratch.iterdir())) == ([], [])
        finally:
            for pid in in_session(process.pid):
                os.kill(pid, signal.SIGKILL)


def at_the_first_plan(number):
    return lambda progress: progress.cost and os.kill(os.getpid(), number)


@pytest.mark.parametrize("method", ["adaptive", "search"])
def test_ctrl_c_ends_a_loop_of_solves_with_the_best_plan_in_reach(method):
    solves = (
        ro.solve(*HARD, method, time_limit=600, progress=at_the_first_plan(signal.SIGINT)) for _ in "ab"
    )
    with pytest.raises(KeyboardInterrupt) as caught:
        list(solves)
    plan = caught.value.result
    assert (plan.status, plan.interrupted, ro.simulate(HARD[0], plan).valid) == ("feasible", True, True)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not ro.solve("example:chain:4", 4).interrupted


@pytest.mark.parametrize("study", [ro.min_memory, lambda graph: ro.max_batch(graph, 100)])
def test_ctrl_c_between_two_probes_keeps_a_studys_answer(study, monkeypatch):
    probe = probing.Prober.probe
    monkeypatch.setattr(
        probing.Prober, "probe", lambda *x: (probe(*x), signal.raise_signal(signal.SIGINT))[0]
    )
    with pytest.raises(KeyboardInterrupt) as caught:
        study("example:chain:8")
    assert (caught.value.result.status, caught.value.result.plan.interrupted) == ("feasible", True)


@pytest.mark.parametrize("study", [ro.sweep, ro.bench])
def test_ctrl_c_keeps_the_finished_cells_of_a_table(study):
    def after_one(done, total):
        if done:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        study(["example:chain:4", HARD[0]], [12], ["adaptive"], workers=1, progress=after_one)
    finished, left = caught.value.result
    assert (finished.status, finished.cost) == ("optimal", 9)
    assert (left.status, left.message) == ("error", "Interrupted.")


@pytest.mark.parametrize("command", ["sweep --methods", "bench --formulations"])
def test_a_stopped_command_prints_its_finished_cells_and_leaves_an_earlier_table(command, tmp_path):
    program = """
from remat_opt.cli import main
from remat_opt.studies.sweeps.journal import Journal
add = Journal.add
Journal.add = lambda *arguments: (add(*arguments), print(flush=True))
main()
"""
    (table := tmp_path / "table.csv").write_text("earlier")
    arguments = f"{command} adaptive example:chain:4 {HARD[0]} --budgets 12 --workers 1 --time-limit 600"
    with started(program, *arguments.split(), "--output", table, scratch=tmp_path) as process:
        process.terminate()
        output, errors = process.communicate(timeout=60)
        assert (process.returncode, errors) == (-signal.SIGTERM, "")
    assert ("optimal" in output, "Interrupted" in output, table.read_text()) == (True, True, "earlier")


def test_a_programs_own_handler_runs_and_what_it_raises_waits_for_the_end():
    calls = []
    signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    assert ro.solve("example:chain:8", 4, progress=at_the_first_plan(signal.SIGTERM)).status == "optimal"
    assert calls
    signal.signal(signal.SIGTERM, own := lambda *_: sys.exit(3))
    with pytest.raises(SystemExit) as caught:
        ro.solve(*HARD, time_limit=600, progress=at_the_first_plan(signal.SIGTERM))
    assert (caught.value.code, caught.value.result.status) == (3, "feasible")
    assert signal.getsignal(signal.SIGTERM) is own


def test_a_second_ctrl_c_gets_out_of_a_users_endless_loop(monkeypatch):
    def stuck(progress):
        while progress.cost:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(signals, "_PATIENCE", 0.01)
    with pytest.raises(KeyboardInterrupt) as caught:
        ro.solve(*HARD, threads=1, progress=stuck)
    assert caught.value.result.status == "feasible"


# The command line, which says when it calls a solver.
ANNOUNCED = """
from remat_opt.cli import main
from remat_opt.solvers import Solver
solve = Solver.solve
Solver.solve = lambda *arguments: print("solving", flush=True) or solve(*arguments)
main()
"""


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)])
def test_the_command_saves_its_plan_and_then_ends_by_the_signal(solver, number, send, tmp_path):
    need_solver(solver)
    size = 13 if solver in ("gurobi", "cplex", "xpress") else 30  # within their free licences
    arguments = (
        f"solve example:chain:{size} --budget 4 --method checkmate --solver {solver} --time-limit 3000"
    )
    with started(
        ANNOUNCED, *arguments.split(), "--output", tmp_path / "plan.json", scratch=tmp_path
    ) as process:
        time.sleep(1.5 * (size == 30))
        send(process.pid, number)
        output, errors = process.communicate(timeout=60)
        assert (process.returncode, errors) == (-number, "")
    saved = ro.read_plan(tmp_path / "plan.json")
    assert (saved.status, saved.interrupted, "Interrupted" in output) == ("feasible", True, True)


@pytest.mark.parametrize(
    "work",
    [
        "[ro.solve(*HARD, time_limit=3000, progress=print) for _ in range(3)]",
        "ro.sweep('example:chain:30', [6], ['checkmate'], ['cbc'], time_limit=3000, progress=print)",
    ],
    ids=["loop", "sweep"],
)
@pytest.mark.parametrize(("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)])
def test_a_script_ends_by_the_signal(work, number, send, tmp_path):
    if "cbc" in work:
        need_solver("cbc")
    program = f"import remat_opt as ro, sys; sys.stdout.reconfigure(line_buffering=True); {HARD=}; {work}"
    with started(program, scratch=tmp_path) as process:
        time.sleep(2 * ("sweep" in work))
        send(process.pid, number)
        assert process.wait(60) == -number


def test_sigterm_in_the_middle_of_a_write_leaves_no_file(tmp_path):
    program = """
import sys, time
from remat_opt._support.files import replacing
with replacing(sys.argv[1]):
    print(flush=True), time.sleep(60)
"""
    with started(program, tmp_path / "scratch" / "plan.json", scratch=tmp_path) as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


AT_RANDOM_MOMENTS = """
import os, random, signal, threading, time, remat_opt as ro
signal.signal(signal.SIGTERM, signal.default_int_handler)
chance, graph, with_plans = random.Random(0), ro.examples.chain(60), 0
ro.solve(graph, 7, time_limit=1), print(flush=True)
for _ in range(300):
    number, method = chance.choice([signal.SIGINT, signal.SIGTERM]), chance.choice([None, None, "rounding"])
    timer = threading.Timer(chance.uniform(0, 0.06), os.kill, (os.getpid(), number))
    try:
        ro.solve(graph, 7, method, time_limit=3000, progress=lambda _: timer.ident or timer.start())
    except KeyboardInterrupt as stop:
        assert stop.result.interrupted
        with_plans += stop.result.schedule is not None and ro.simulate(graph, stop.result).valid
    else:
        raise AssertionError("the signal was lost")
print(with_plans, ro.solve("example:chain:4", 4).cost)
"""


def test_a_signal_at_any_moment_ends_the_solve_and_hangs_nothing(tmp_path):
    with started(AT_RANDOM_MOMENTS, scratch=tmp_path) as process:
        output, errors = process.communicate(timeout=300)
    with_plans, cost = map(int, output.split() or [0, 0])
    assert (errors, cost) == ("", 11)
    assert with_plans > 100
