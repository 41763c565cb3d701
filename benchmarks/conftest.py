"""`pytest benchmarks` prints the figures in docs/benchmarks.md. Results are asserted; times are reported."""

from pathlib import Path

import pytest

from benchmarks.targets import DEFAULT_GRAPHS, DEFAULT_TARGETS, SHARED, read_targets, warm_up

_FIGURES = []


def pytest_addoption(parser):
    parser.addoption("--graphs", type=Path, default=DEFAULT_GRAPHS, help="the folder of graph files")
    parser.addoption("--targets", type=Path, default=DEFAULT_TARGETS, help="the CSV file of targets")
    parser.addoption("--models", type=Path, default=SHARED / "edge", help="a folder of .tflite models")
    parser.addoption("--plot", type=Path, help="where to draw the Llama's peak against its step time")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for line in _FIGURES:
        terminalreporter.line(line)


@pytest.fixture(scope="session", autouse=True)
def _warm():
    warm_up()


@pytest.fixture
def report():
    return _FIGURES.append


@pytest.fixture
def targets(request):
    """A function from tiers to their rows."""

    def rows(*tiers):
        found = read_targets(request.config.getoption("targets"), request.config.getoption("graphs"), *tiers)
        return found or pytest.skip("no targets: pass --graphs and --targets")

    return rows


@pytest.fixture
def once(benchmark):
    """Time one call, for work too long to repeat."""
    return lambda function: benchmark.pedantic(function, rounds=1)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """No measurement or plan is known."""
    monkeypatch.setenv("REMAT_OPT_CACHE", str(tmp_path))
