"""Solving from several threads, and after a fork."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import remat_opt as ro
from tests.support.checks import need_solver, python


@pytest.mark.parametrize("solver", ["highs", "scip", "cbc"])
def test_solves_from_two_threads(solver):
    need_solver(solver)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(
            lambda budget: ro.solve("example:chain:4", budget, "checkmate", solver=solver), [3, 4, 5] * 2
        )
        assert [result.cost for result in results] == [15, 11, 10] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_solve_after_a_fork():
    code = """
import os, remat_opt as ro
ro.solve("example:chain:4", 4, "checkmate", threads=2)
if os.fork() == 0:
    print(ro.solve("example:chain:4", 3, "checkmate", threads=2).cost, flush=True)
    os._exit(0)
os.wait()
"""
    assert python(code).stdout == "15\n"
