"""No solve waits for the compiler, and none depends on its cache."""

import importlib
import json
import os
import resource
import subprocess
import sys
import time
from collections import namedtuple

import numba
import numpy as np
import pytest

import remat_opt as ro
from remat_opt._support import compiling, jit, kernel_cache
from remat_opt._support.checked import verified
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
jit._LOADING_SECONDS = portfolio.FIRST_HEAD_START_SECONDS = 1e3  # however slow the machine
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
        assert build._answer is None or compiling._loaded(verified(build._key, build._answer)), (
            build._function
        )
        assert compiling._loaded(kernel_cache.load(build._function, build._key)), build._function


def test_while_its_kernel_is_compiled_the_search_runs_interpreted_and_the_default_goes_on(monkeypatch):
    monkeypatch.setattr(jit.kernel, "compiled", lambda *_: None)
    monkeypatch.setattr("remat_opt.methods.cooling.PATIENCE", 100)
    assert ro.solve("example:chain:4", 3, "search", threads=1, time_limit=600).stats["moves"] > 0
    assert ro.solve("example:chain:8", 4, threads=1, time_limit=600).status == "optimal"


def test_a_damaged_cache_is_rebuilt(tmp_path):
    def source():
        return python(REPLAY, NUMBA_CACHE_DIR=str(tmp_path)).strip()

    assert source() == "compiled"
    (path,) = tmp_path.rglob("*.nbc")
    with path.open("r+b") as file:
        file.seek(4096), file.write(bytes(4096))
    assert [source(), source()] == ["compiled", "cached"]


SOURCES = {
    "toy_sizes": "SCALE = 3\nOFFSETS = (1, 2)",
    "toy_callees": """
import toy_sizes
from toy_sizes import OFFSETS
from remat_opt._support.jit import inner
@inner
def shifted(x, times=1):
    return x * toy_sizes.SCALE + times * OFFSETS[1]
""",
    "toy_kernels": """
from toy_callees import shifted
from remat_opt._support.jit import kernel
@kernel
def twice(x):
    return 2 * shifted(x)
""",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Writes a kernel in three files, with a replacement in their text, and loads it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def load(old="", new=""):
        for name, source in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("toy_kernels").twice.function

    return load


def test_the_key_follows_all_that_a_kernel_is_made_from(toy, monkeypatch):
    def key(*edit, argument=1):
        return kernel_cache.key_of(toy(*edit), [numba.typeof(argument)])

    edits = [("= 3", "= 4"), ("(1, 2)", "(1, 5)"), ("+ times", "- times"), ("=1", "=2"), ("2 *", "3 *")]
    keys = [key(), *(key(*edit) for edit in edits), key("inner", "vectorised"), key(argument=1.0)]
    keys += [key(argument=namedtuple("Pair", fields)(1, 1)) for fields in ("a b", "b a")]
    assert key() == keys[0]
    codegen = type(compiling._CONTEXT.codegen())
    for other in [(numba, "__version__", "9"), (sys, "version", "9"), (codegen, "magic_tuple", lambda _: ())]:
        with monkeypatch.context() as patch:
            patch.setattr(*other)
            keys.append(key())
    assert len(set(keys)) == len(keys)


def test_an_upgrade_under_a_running_program_gives_each_release_its_own_code(toy):
    def run(function):
        build = compiling.Build(function, (10,))
        while build.code() is None:
            time.sleep(0.05)
        return build.code()(10), "cached" if build._process is None else "compiled"

    old, new = toy(), toy("= 3", "= 4")
    assert [run(old), run(new), run(old)] == [(64, "compiled"), (84, "cached"), (64, "cached")]


def test_only_a_whole_file_for_this_key_is_loaded(toy, tmp_path):
    function = toy()
    for key in "ab":
        kernel_cache.save(function, key, key.encode() * 100)
    ours, other = sorted(tmp_path.rglob("*.nbc"))
    whole = ours.read_bytes()
    assert kernel_cache.load(function, "a") == b"a" * 100
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [other.read_bytes(), whole + b"a", *flipped, *(whole[:i] for i in range(len(whole)))]:
        ours.write_bytes(damaged)
        assert kernel_cache.load(function, "a") is None


def test_the_files_unused_for_longest_are_deleted(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MOST_FILES", 3)
    function = toy()
    for second, key in enumerate("abc"):
        kernel_cache.save(function, key, b"code")
        os.utime(kernel_cache._path(function, key), (second, second))
    kernel_cache.load(function, "a")
    kernel_cache.save(function, "d", b"code")
    assert [key for key in "abcd" if kernel_cache.load(function, key)] == ["a", "c", "d"]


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
