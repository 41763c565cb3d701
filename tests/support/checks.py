"""What every result must satisfy."""

import importlib.util
import math
import os
import subprocess
import sys
import time

import pytest

from remat_opt._support import jit
from remat_opt.solvers import SOLVERS
from tests.support import twin


def need(available, what):
    """Skip for a missing optional part, except in CI, which installs them all."""
    if not available:
        if os.environ.get("REMAT_OPT_REQUIRE_ALL"):
            pytest.fail(f"{what} is not installed", pytrace=False)
        pytest.skip(f"{what} is not installed", allow_module_level=True)


def need_module(name):
    need(importlib.util.find_spec(name) is not None, name)


def need_solver(name):
    need(SOLVERS[name].installed, name)


def python(code, **environment):
    """Run code in a new process."""
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
        timeout=300,
    )


def wait_for_kernels():
    while not all(build.is_done for build in jit._process.builds.values()):
        time.sleep(0.05)


def assert_sound(graph, result):
    """The twin accepts the plan, and finds the same cost and peak."""
    outcome = twin.replay(graph, result.schedule, result.budget, result.reorder)
    assert outcome.bad_step is None
    assert max(outcome.timeline) == result.peak_ram <= result.budget
    if result.objective == "time" and result.storage is None:
        assert outcome.cost == pytest.approx(result.cost, rel=1e-12, abs=0)


def assert_consistent(graph, result, truth):
    """No claim contradicts `truth`, the optimum of the result's class. Returns whether it is reached."""
    if result.schedule is None:
        assert result.status == "no_solution" or truth == math.inf
        assert result.lower_bound is None or result.lower_bound <= truth * (1 + 1e-12)
        return False
    assert_sound(graph, result)
    assert result.cost >= truth * (1 - 1e-12)
    assert result.lower_bound is None or result.lower_bound <= truth * (1 + 1e-12)
    reached = result.cost * (1 - 1e-4) <= truth
    assert result.status == "feasible" or (result.status == "optimal" and reached)
    return reached
