"""Quantised ONNX models take the room that onnxruntime writes."""

import numpy as np
import pytest

import remat_opt as ro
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

SCALES = {"s": np.float32(0.1), "z": np.uint8(3)}
DATA = np.ones((1, 4, 6, 6), "u1")


@pytest.fixture
def read(tmp_path):
    def read(model, **options):
        onnx.save(model, tmp_path / "read.onnx")
        return ro.read_graph(tmp_path / "read.onnx", **options)

    return read


def sizes(graph):
    return {node.id: node.cost_ram for node in graph.nodes}


def assert_sized_as_written(graph, made):
    assert sizes(graph) == {name: made[name].nbytes for name in sizes(graph)}


def test_a_network_in_qdq_form_has_no_floats(read, tmp_path):
    onnx.save(build(NETWORK, **WEIGHTS), tmp_path / "model.onnx")
    model = onnx.load(quantise(tmp_path / "model.onnx", network_inputs()))
    made, plain = run(model, **network_inputs()), ro.read_graph(tmp_path / "model.onnx")
    assert_sized_as_written(graph := read(with_integer_ends(model)), made)
    assert {made[node.id].dtype for node in graph.nodes} == {np.dtype("i1")}
    assert graph.base_peak < plain.base_peak / 3.5
    assert read(model, weights_in_flash=True).fixed_ram == 2 * 8 * 8 + 8 * 8 * 8  # the inputs


def test_a_network_of_quantised_operators(read, tmp_path):
    onnx.save(build(NETWORK, **WEIGHTS), tmp_path / "model.onnx")
    model = onnx.load(quantise(tmp_path / "model.onnx", network_inputs(), "QOperator"))
    assert "com.microsoft" in {node.domain for node in model.graph.node}
    assert_sized_as_written(read(model), run(model, **network_inputs()))


@pytest.mark.parametrize(
    "step",
    [
        "QLinearAdd(row, s, z, x, s, z, s, z)",
        "QLinearMul(x, s, z, row, s, z, s, z)",
        "QLinearSigmoid(x, s, z, s, z)",
        "QLinearSoftmax<axis=1, opset=13>(x, s, z, s, z)",
        "QLinearConcat<axis=1>(s, z, x, s, z, x, s, z)",
        "QLinearAveragePool<kernel_shape=[3, 3], strides=[2, 2]>(x, s, z, s, z)",
        "QLinearAveragePool<kernel_shape=[2, 2], channels_last=1>(x, s, z, s, z)",
        "QLinearGlobalAveragePool(x, s, z, s, z)",
        "QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, z)",
        "QLinearWhere(mask, x, s, z, row, s, z, s, z)",
        'QGemm<transB=1>(flat, s, z, w, s, z, "", s, z)',
        "QGemm<transB=1>(flat, s, z, w, s, z)",
        "MatMulIntegerToFloat(x, w, s, s)",
        "DynamicQuantizeMatMul(real, w, s)",
        "QuantizeLinear(real, s, z)",
        "DequantizeLinear(x, s, z)",
    ],
)
def test_each_operator_of_onnxruntime(read, step):
    text = f"""(uint8[1, 4, 6, 6] x) => (y) {{
        flat = Flatten<axis=3>(x)  real = Cast<to=1>(x)  y = com.microsoft.{step} }}"""
    model = build(text, row=np.ones(6, "u1"), w=np.ones((6, 6), "u1"), mask=np.ones(6, bool), **SCALES)
    assert_sized_as_written(read(model), run(model, x=DATA))


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        ("b = Flatten(a)", {}),
        ("b = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a)", {"q": 36}),
        ("c = Conv(a, v) b = Relu(c)", {"q": 72}),
        ("b = Conv(a, w)", {"a": 576, "b": 288, "q": 72}),  # its weights are floats
        ("c = Exp(a) b = Mul(c, a)", {"a": 576, "c": 576, "b": 576, "q": 144}),
        ("c = Exp(a) d = Relu(c) b = Add(c, d)", {"a": 576, "c": 576, "d": 576, "b": 576, "q": 144}),
    ],
)
def test_floats_count_only_where_a_runtime_needs_them(read, middle, expected):
    text = f"""(uint8[1, 4, 6, 6] x) => (y) {{
        v = DequantizeLinear(k, s, z)  a = DequantizeLinear(x, s, z)  {middle}  q = QuantizeLinear(b, s, z)
        y = ReduceMax(q) }}"""
    graph = read(build(text, w=(2, 4, 1, 1), k=np.ones((2, 4, 1, 1), "u1"), **SCALES))
    assert sizes(graph) == expected | {"y": 1}


def test_a_float_weight_that_is_only_quantised_counts_as_integers(read):
    text = """(uint8[1, 100] x) => (y) { k = QuantizeLinear(w, s, z)  v = DequantizeLinear(k, s, z)
        a = DequantizeLinear(x, s, z)  b = MatMul(a, v)  y = QuantizeLinear(b, s, z) }"""
    assert read(build(text, w=(100, 50), **SCALES)).fixed_ram == 100 + 100 * 50 + 4 + 1


def test_a_float_that_is_also_an_output_is_made(read):
    text = """(uint8[8] x) => (float[8] a, uint8[8] y) {
        a = DequantizeLinear(x, s, z)  b = Tanh(a)  y = QuantizeLinear(b, s, z) }"""
    graph = read(build(text, **SCALES))
    assert (sizes(graph), graph.edges) == ({"a": 32, "y": 8}, ())


@pytest.mark.parametrize("scale", [0.7, 0.35, 0.9, 1.3, 2.1])
def test_resize_has_room_for_what_onnxruntime_writes(read, scale):
    text = '(float[1, 1, 10, 20] x) => (y) { r = Resize(x, "", scales) y = Relu(r) }'
    model = build(text, scales=np.array([1, 1, scale, scale], "f4"))
    assert_sized_as_written(read(model), run(model, x=np.ones((1, 1, 10, 20), "f4")))


def test_weights_that_are_trained_cannot_stay_in_flash(read):
    with pytest.raises(ro.OptionError, match="cannot stay in flash"):
        read(build(NETWORK, **WEIGHTS), training=True, weights_in_flash=True)
