"""Starting up, and keeping to a time limit."""

import subprocess
import sys

import pytest

import remat_opt as ro


@pytest.mark.parametrize("arguments", ["--help", "solve example:vgg16 --budget 80%"])
def test_start(arguments, benchmark, report):
    command = [sys.executable, "-m", "remat_opt", *arguments.split()]
    run = benchmark.pedantic(lambda: subprocess.run(command, capture_output=True), rounds=5, warmup_rounds=1)
    report(f"remat-opt {arguments}: {benchmark.stats['median']:.2f} s")
    assert run.returncode == 0


def test_time_limit(once, report):
    methods = ("adaptive", "search", "checkmate", "rounding", "griewank")
    results = once(lambda: [ro.solve("example:resnet50", "28%", method, time_limit=3) for method in methods])
    report("a limit of 3 s took " + ", ".join(f"{r.seconds:.2f} s for {r.method}" for r in results))
    assert results[0].schedule is not None
