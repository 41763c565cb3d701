"""Starting up, and keeping to a time limit."""

import os
import subprocess
import sys
import time
from statistics import median

import pytest

import remat_opt as ro

IMPORTS = ["-c", "import numpy, highspy, pyomo.environ"]
README_SOLVE = ["-m", "remat_opt", "solve", "example:resnet50", "--budget", "50%"]
# It prints the seconds from the moment that the graph is read, and the answer.
TIMED = """
import sys, time, remat_opt as ro
from remat_opt.io.sources import as_graph
ro.solve, ro.max_batch, ro.min_memory
graph = as_graph(sys.argv[1])
start = time.monotonic()
answer = {call}
print(f"{{time.monotonic() - start:.2f}} s, {{answer.status}}")
"""


def seconds_of(arguments, **environment):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True
    )
    return time.perf_counter() - start


def test_start(once, report, tmp_path):
    """A first solve has no cache of Numba's; the later ones have whatever it left."""

    def ratios():
        for run in range(7):
            cache = {"NUMBA_CACHE_DIR": str(tmp_path / str(run))}
            base = seconds_of(IMPORTS)
            yield [base, *(seconds_of(README_SOLVE, **cache) / base for _ in range(2))]

    base, first, later = map(median, zip(*once(lambda: list(ratios())), strict=True))
    report(f"README's solve over the imports ({base:.2f} s): first {first:.2f}, later {later:.2f}")
    report(f"remat-opt --help: {seconds_of(['-m', 'remat_opt', '--help']):.2f} s")


def test_time_limit(once, report):
    methods = ("adaptive", "search", "checkmate", "rounding", "griewank")
    results = once(lambda: [ro.solve("example:resnet50", "28%", method, time_limit=3) for method in methods])
    report("a limit of 3 s took " + ", ".join(f"{r.seconds:.2f} s for {r.method}" for r in results))
    assert results[0].schedule is not None


@pytest.mark.parametrize(
    ("graph", "call"),
    [
        ("dense_3000.json.gz", "ro.solve(graph, '70%', time_limit=1)"),
        ("dense_3000.json.gz", "ro.solve(graph, '70%', 'greedy', time_limit=1)"),
        ("example:transformer:1000", "ro.max_batch(graph, '10TiB', time_limit=1)"),
        ("example:transformer:1000", "ro.min_memory(graph, time_limit=1)"),
        ("example:resnet50", "ro.solve(graph, '50%', time_limit=2)"),
        ("example:resnet50", "ro.solve(graph, '20%', time_limit=2)"),
    ],
)
def test_time_limit_in_a_new_process(graph, call, request, report, tmp_path):
    if not graph.startswith("example:"):
        graph = request.config.getoption("graphs").parent / "cases" / "files" / graph
        if not graph.exists():
            pytest.skip("the case is absent")
    command = [sys.executable, "-c", TIMED.format(call=call), graph]
    warm, cold = (
        subprocess.check_output(command, env=os.environ | cache, text=True).strip()
        for cache in ({}, {"NUMBA_CACHE_DIR": str(tmp_path)})
    )
    report(f"{call} on {os.path.basename(graph)}: {warm}; with no cache {cold}")
    time.sleep(8)  # for the compilers that it started
