"""Arenas for TFLite models, beside those of TFLite Micro's own planner."""

import pytest

import remat_opt as ro

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite_micro")

from tests.support.tflite_models import interpret


def test_arenas(request, tmp_path, capfd, once, report):
    paths = sorted(request.config.getoption("models").glob("*.tflite")) or pytest.skip(
        "no models: pass --models"
    )
    for path, placement in zip(paths, once(lambda: [ro.place(x) for x in paths]), strict=True):
        placement.save(planned := tmp_path / path.name)
        (before, own), (after, arena) = interpret(path, capfd), interpret(planned, capfd)
        report(f"| `{path.stem}` | {own:,} | {arena:,} | {placement.plan.peak_ram:,} |")
        assert (after, arena) == (before, placement.size)
        assert arena <= own
