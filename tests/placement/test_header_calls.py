"""A C runtime that knows only the header gives onnxruntime's outputs."""

from pathlib import Path

import numpy as np
import pytest

import remat_opt as ro
from tests.support import SUPPORT, compiling
from tests.support.arena import random_plan
from tests.support.checks import need_module

need_module("onnx")
need_module("onnxruntime")

import onnx

from tests.support.onnx_models import (
    NETWORK,
    WEIGHTS,
    build,
    network_inputs,
    quantise,
    run,
    with_integer_ends,
)

RUNTIME = (SUPPORT / "runtime.c").read_text()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_runs_like_onnxruntime(model, inputs, language="c", tolerance=1e-4):
    Path("inputs.bin").write_bytes(b"".join(inputs[x.name].tobytes() for x in model.graph.input))
    done = compiling.compile_and_run(RUNTIME, language)
    names, truth = [x.name for x in model.graph.output], run(model, **inputs)
    assert (done.returncode, done.stdout.split()) == (0, names)
    expected = np.concatenate([truth[name].ravel() for name in names])
    assert np.unique(expected).size > 3
    np.testing.assert_allclose(np.fromfile("outputs.bin", expected.dtype), expected, atol=tolerance)


@pytest.mark.parametrize("language", compiling.LANGUAGES)
def test_a_network_with_reruns(language):
    onnx.save(model := build(NETWORK, **WEIGHTS), "model.onnx")
    graph = ro.read_graph("model.onnx", weights_in_flash=True)
    plan = ro.solve(graph, graph.base_peak - 1)
    assert ro.simulate(graph, plan).reruns
    ro.place(graph, plan).save("plan.h")
    assert_runs_like_onnxruntime(model, network_inputs(), language)


@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_with_paging_and_second_copies(seed):
    onnx.save(model := build(NETWORK, **WEIGHTS), "model.onnx")
    graph = ro.read_graph("model.onnx")
    ro.place(graph, random_plan(graph, seed), 4, time_limit=0.3).save("plan.h")
    assert_runs_like_onnxruntime(model, network_inputs())


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_quantised_network(per_channel):
    onnx.save(build(NETWORK, **WEIGHTS), "model.onnx")
    model = onnx.load(quantise(Path("model.onnx"), network_inputs(), per_channel=per_channel))
    onnx.save(model, "model.onnx")
    ro.place("model.onnx").save("plan.h")
    assert_runs_like_onnxruntime(model, network_inputs(), tolerance=0.1)
    made = run(model, **network_inputs())
    onnx.save(with_integer_ends(model), "model.onnx")
    ro.place("model.onnx").save("plan.h")
    assert_runs_like_onnxruntime(model, {x.name: made[x.name] for x in model.graph.input}, tolerance=1)


def test_a_bias_a_clamp_and_a_new_scale_in_a_quantised_group():
    text = """(int8[1, 2, 8] x) => (int8[1, 16] y) {
        a = DequantizeLinear(x, s, z)  flat = Flatten(a)  v = DequantizeLinear(w, t)
        p = MatMul(flat, v)  q = Add(b, p)  r = Clip(q, low, high)  h = QuantizeLinear(r, s, z)
        k = DequantizeLinear(h, s, z)  y = QuantizeLinear(k, t, z) }"""
    rng, scalars = np.random.default_rng(0), {"s": 0.05, "t": 0.02, "low": -1, "high": 2}
    weights = {"w": rng.integers(-30, 30, (16, 16), "i1"), "b": (16,), "z": np.int8(3)}
    onnx.save(model := build(text, **weights, **{k: np.float32(x) for k, x in scalars.items()}), "model.onnx")
    graph = ro.read_graph("model.onnx")
    assert [(x.extra["op"], x.cost_ram) for x in graph.nodes] == [("MatMul", 16), ("Identity", 16)]
    ro.place(graph).save("plan.h")
    assert_runs_like_onnxruntime(model, {"x": rng.integers(-20, 20, (1, 2, 8), "i1")}, tolerance=1)


def test_folded_constants_and_an_argument_left_out():
    text = """(float[1, 6] x) => (float[1, 6] y) {
        high = Constant<value_float=0.5>()  v = Exp(w)  h = Mul(x, v)  y = Clip(h, "", high) }"""
    onnx.save(model := build(text, w=(6,)), "model.onnx")
    ro.place("model.onnx").save("plan.h")
    assert_runs_like_onnxruntime(model, {"x": np.linspace(-2, 1, 6, dtype="f4")[None]})


def test_a_graph_file_keeps_the_operators_and_takes_its_weights_from_the_model(cli, tmp_path):
    onnx.save(model := build(NETWORK, **WEIGHTS), "model.onnx")
    assert cli("convert", "model.onnx", "--weights-in-flash")[0] == 0
    assert str(tmp_path) not in Path("graph.json").read_text()
    assert cli("place", "graph.json", "--output", "plan.h")[0] == 0
    assert ['"w1"' in (text := Path("plan.h").read_text()), "define REMAT_HAS_WEIGHTS" in text] == [
        True,
        False,
    ]
    assert cli("place", "graph.json", "--model", "model.onnx", "--output", "plan.h")[0] == 0
    assert_runs_like_onnxruntime(model, network_inputs())


def test_weights_are_never_taken_from_another_model():
    onnx.save(build(NETWORK, **WEIGHTS), "model.onnx")
    placement = ro.place("model.onnx")
    onnx.save(build(NETWORK, **WEIGHTS | {"b5": np.ones(5, "f4")}), "model.onnx")
    with pytest.raises(ro.OptionError, match="not the model from which the graph was read"):
        placement.save("plan.h", model="model.onnx")
    assert not Path("plan.h").exists()
    with pytest.warns(UserWarning, match="has gone or changed"):
        placement.save("plan.h")
    assert "define REMAT_HAS_WEIGHTS" not in Path("plan.h").read_text()


def test_an_edited_graph_has_no_operators_where_they_would_read_freed_bytes():
    onnx.save(build(NETWORK, **WEIGHTS), "model.onnx")
    edited = ro.read_graph("model.onnx").to_networkx()
    edited.nodes["a"]["cost_cpu"] = 5
    ro.place(edited).save("plan.h")
    assert "remat_calls" in Path("plan.h").read_text()
    edited.remove_edge("skip", "d")
    with pytest.warns(UserWarning, match="has been changed"):
        ro.place(edited).save("plan.h")
    assert "remat_calls" not in Path("plan.h").read_text()


@pytest.mark.parametrize("language", compiling.LANGUAGES)
def test_names_stay_text_and_a_training_step_compiles(language):
    model = build("(float[2, 4] x) => (y) { h = MatMul(x, w) y = LeakyRelu<alpha=1.0>(h) }", w=(4, 4))
    name = '*/ "??/\n' + "é" * 3000
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name
    model.graph.node[1].attribute[0].f = np.inf
    onnx.save(model, "model.onnx")
    ro.place(ro.read_graph("model.onnx", training=True)).save("plan.h")
    source = """#include <stdio.h>\n#include "plan.h"\nint main(void) {
        for (unsigned k = 0; k < REMAT_STEP_COUNT; k++)
            if (remat_calls[k].op == REMAT_OP_MatMulGrad) printf("%s", remat_calls[k].outputs[1].value->name);
        return 0; }"""
    assert compiling.compile_and_run(source, language).stdout == f"{name}_gradient"
