"""No solve waits for the compiler, and none depends on its cache."""

import json
import os
import resource
import subprocess
import sys

import numpy as np
import pytest

import remat_opt as ro
from remat_opt._support import compiling, jit
from remat_opt.core.problem import Problem
from remat_opt.encodings.runs import given_runs
from remat_opt.heuristics import greedy
from remat_opt.heuristics.annealing.annealer import Annealer
from tests.support.checks import wait_for_kernels
from tests.support.graphs import random_case

# It prints how the simulator's kernel first answered, and then replays with the compiled one.
REPLAY = """
import time, remat_opt as ro
from remat_opt._support import compiling, jit
jit._process.interpreted_seconds = 1e9
compiling._compile = None  # the fallback would hide an answer that this release of Numba cannot load
plan = [("compute", 0), ("compute", 1), ("compute", 2)]
assert ro.simulate("example:chain:1", plan).valid
(build,) = jit._process.builds.values()
print("cached" if build._process is None else "compiled")
while build.code() is None:
    time.sleep(0.05)
assert ro.simulate("example:chain:1", plan).peak_ram == 3
"""


def python(code, preexec_fn=None, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.check_output(command, env=environment, text=True, timeout=300, preexec_fn=preexec_fn)


def test_a_first_solve_loads_neither_numba_nor_pyomos_plugins(tmp_path):
    code = """
import json, sys, remat_opt as ro
from remat_opt._support import jit
from remat_opt.methods import portfolio
jit._LOADING_SECONDS = portfolio._FIRST_HEAD_START_SECONDS = 1e3  # however slow the machine
status = ro.solve("example:resnet50", "50%").status
print(json.dumps([status, *{"numba", "networkx", "pyomo.environ", "pydantic"} & {*sys.modules}]))
"""
    assert json.loads(python(code, NUMBA_CACHE_DIR=str(tmp_path))) == ["optimal"]


def test_interpreted_kernels_give_what_compiled_ones_give(monkeypatch):
    def outcomes():
        found = []
        for seed in range(20):
            graph, budget = random_case(seed, operations=(10, 40), paging=True)
            problem = Problem(graph, budget)
            schedule = greedy.evict_greedily(problem, paging=seed % 2 == 0)
            annealer = Annealer(problem, given_runs(problem), given_runs(problem), seed, long_bursts=True)
            annealer.walk(500, 0.3)
            found.append([list(schedule), ro.simulate(graph, schedule).timeline, annealer.runs])
        return found

    outcomes()
    wait_for_kernels()
    compiled = outcomes()
    monkeypatch.setattr(jit.kernel, "compiled", lambda *_: None)
    monkeypatch.setattr(greedy, "_SLICE", 7)  # pausing changes nothing either
    np.testing.assert_equal(outcomes(), compiled)


def test_every_kernel_comes_back_from_its_compiler_and_is_then_in_the_cache():
    """Both paths use Numba's internals and forgive any error, so a broken one would only be slow."""
    ro.solve("example:chain:4", 3, "search", work_limit=0.01)
    wait_for_kernels()
    assert jit._process.builds
    for build in jit._process.builds.values():
        assert build._answer is None or compiling._from_answer(build._answer), build._function
        assert compiling._from_cache(build._function, build._signature), build._function


def test_while_its_kernel_is_compiled_the_search_runs_interpreted_and_the_default_goes_on(monkeypatch):
    monkeypatch.setattr(jit.kernel, "compiled", lambda *_: None)
    monkeypatch.setattr("remat_opt.methods.cooling._PATIENCE", 100)
    assert ro.solve("example:chain:4", 3, "search", threads=1, time_limit=600).stats["moves"] > 0
    assert ro.solve("example:chain:8", 4, threads=1, time_limit=600).status == "optimal"


def test_a_damaged_cache_is_rebuilt(tmp_path):
    def source():
        return python(REPLAY, NUMBA_CACHE_DIR=str(tmp_path)).strip()

    assert source() == "compiled"
    for pattern, length in [("*.nbi", 0), ("*.nbc", 100)]:
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(path.read_bytes()[:length])
        assert source() == "compiled"
    assert source() == "cached"


@pytest.mark.parametrize("obstacle", ["nowhere", "full"])
def test_a_cache_that_cannot_be_written_is_bypassed(obstacle, tmp_path):
    # Leaving Numba no locator, in the compiler's process too, is a read-only install and home, even for root.
    (tmp_path / "sitecustomize.py").write_text(
        "from numba.core.caching import CacheImpl\nCacheImpl._locator_classes.clear()"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    nowhere = {"PYTHONPATH": path} if obstacle == "nowhere" else {}
    no_room = (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))) if obstacle == "full" else None
    code = REPLAY + "assert build._answer"
    assert (
        python(code, no_room, NUMBA_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1", **nowhere)
        == "compiled\n"
    )
    assert not list(tmp_path.rglob("*.nbc"))
