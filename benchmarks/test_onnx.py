"""The models that come with the onnx package: imported for training, planned and placed."""

import time
from pathlib import Path

import pytest

import remat_opt as ro

onnx = pytest.importorskip("onnx")
MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def test_light_models(once, report):
    def row(path):
        start = time.perf_counter()
        graph = ro.read_graph(path, training=True, batch_size=32)
        seconds, plan = time.perf_counter() - start, ro.solve(graph, "70%", time_limit=5)
        placement = ro.place(graph, plan if plan.schedule else ro.solve(graph, "100%"))
        sizes = (graph.base_peak - graph.fixed_ram) / 2**20, placement.size / 2**20
        outcome = f"{placement.plan.overhead:.1%}" if plan.schedule else plan.status
        return f"| {path.stem[6:]} | {seconds:.2f} | {sizes[0]:,.0f} | {sizes[1]:,.0f} | {outcome} |"

    for line in once(lambda: [row(path) for path in MODELS]):
        report(line)
