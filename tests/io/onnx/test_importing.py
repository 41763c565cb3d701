"""ONNX models as graphs: small ones by hand, the package's own, and PyTorch's exports."""

import gzip
import json
import random
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

import remat_opt as ro
from remat_opt.core.graph.roofline import estimate_seconds
from remat_opt.errors import FileError, GraphError, OptionError, RematError
from tests.support.checks import assert_sound, need_module

need_module("onnx")

import onnx
import onnx.parser
from onnx import TensorProto, numpy_helper

from tests.support.onnx_models import build

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
MLP = """(float[batch, 8] x) => (y) {
    h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }"""
WEIGHTS = {"w": (8, 16), "v": (16, 4)}


@pytest.fixture
def save(tmp_path):
    def write(model, **options):
        model = model if isinstance(model, onnx.ModelProto) else build(model, **options)
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def sizes(graph):
    return {node.id: node.cost_ram for node in graph.nodes}


def saved(graph):
    """The forward tensors that the model's own gradients read."""
    gradients = {node.id for node in graph.operations if node.backward and node.extra["op"] != "LossGrad"}
    return {u for u, v in graph.edges if v in gradients and not graph.node(u).backward}


def test_inference(save):
    graph = ro.read_graph(save(MLP, **WEIGHTS), batch_size=2)
    assert sizes(graph) == {"h": 128, "r": 128, "y": 32}
    assert (graph.name, graph.edges, graph.seconds_per_cost) == ("model", (("h", "r"), ("r", "y")), 1)
    assert graph.fixed_ram == 4 * (2 * 8 + 8 * 16 + 16 * 4)
    assert [node.id for node in graph.nodes if node.output] == ["y"]


def test_training(save):
    graph = ro.read_graph(save(MLP, **WEIGHTS), batch_size=2, training=True)
    backward = {node.id: node.cost_ram for node in graph.nodes if node.backward}
    assert backward == {"y_grad": 32, "r_grad": 128, "h_grad": 128, "w_grad": 0}
    assert saved(graph) == {"r"}
    assert graph.fixed_ram == 4 * (2 * 8 + 2 * (8 * 16 + 16 * 4))
    assert graph.node("r_grad").cost_cpu == 2 * graph.node("y").cost_cpu
    assert graph.node("w_grad").cost_cpu == graph.node("h").cost_cpu


def test_gradients_of_a_branch_are_summed_and_a_sum_passes_its_own_on(save):
    path = save("(float[2, 8] x) => (y) { h = MatMul(x, w) t = Tanh(h) y = Add(h, t) }", w=(8, 8))
    graph = ro.read_graph(path, training=True)
    assert {edge for edge in graph.edges if graph.node(edge[0]).backward} == {
        ("y_grad", "h_grad"),
        ("y_grad", "h_grad_2"),
        ("h_grad", "h_grad_2"),
        ("h_grad_2", "w_grad"),
    }


def test_a_shared_weight_has_one_gradient_that_is_added_to_once(save):
    path = save("(float[2, 8] x) => (y) { h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t) }", w=(8, 4))
    graph = ro.read_graph(path, training=True)
    assert graph.fixed_ram == 64 + 3 * 128
    assert [(x.workspace, x.recomputable) for x in map(graph.node, ["h_grad", "w_grad"])] == [
        (128, False)
    ] * 2


def test_weights_given_as_inputs(save):
    graph = ro.read_graph(
        save(MLP.replace(" x)", " x, float[8, 16] w, float[16, 4] v)")), batch_size=2, training=True
    )
    assert graph == ro.read_graph(save(MLP, **WEIGHTS), batch_size=2, training=True)


def test_a_gradient_with_no_rule_reads_everything(save):
    path = save("(float[1, 2, 4, 4] x) => (y) { h = Mul(x, w) y = LRN<size = 3>(h) }", w=(4,))
    assert saved(ro.read_graph(path, training=True)) == {"h", "y"}


@pytest.mark.parametrize(
    ("step", "arguments", "flops"),
    [
        ("Conv<group = 2>(x, w)", ("8, 512, 32, 32", (512, 256, 3, 3)), 2 * 8 * 512 * 30 * 30 * 256 * 9),
        ("ConvTranspose(x, w)", ("8, 512, 32, 32", (512, 64, 3, 3)), 2 * 8 * 512 * 32 * 32 * 64 * 9),
        ("Gemm<transA = 1>(x, w)", ("512, 1024", (512, 256)), 2 * 1024 * 512 * 256),
        ("MatMul(x, w)", ("4, 1024, 512", (512, 256)), 2 * 4 * 1024 * 512 * 256),
        (
            'Einsum<equation = "...ij,jk->...ik">(x, w)',
            ("4, 1024, 512", (512, 256)),
            2 * 4 * 1024 * 512 * 256,
        ),
    ],
)
def test_products_cost_their_flops(save, step, arguments, flops):
    graph = ro.read_graph(save(f"(float[{arguments[0]}] x) => (y) {{ y = {step} }}", w=arguments[1]))
    assert graph.base_cost == estimate_seconds(flops, 0)


def test_the_rest_costs_the_bytes_that_it_touches(save):
    graph = ro.read_graph(save("(int64[4] x) => (y) { e = Gather(w, x) y = Relu(e) }", w=(1000, 8)))
    assert [node.cost_cpu for node in graph.nodes] == [estimate_seconds(0, 256)] * 2


def test_a_view_keeps_its_source_alive(save):
    text = """(float[2, 3, 4] x) => (y) {
        a = Relu(x) f = Flatten(a) c = Cast<to = 1>(f) t = Transpose(c) y = Identity(t) }"""
    graph = ro.read_graph(save(text))
    assert (sizes(graph), graph.edges, graph.node("t").output) == ({"a": 96, "t": 96}, (("a", "t"),), True)


def test_constants_and_what_follows_from_them_are_fixed(save):
    text = """(float[2, 8] x) => (y) {
        w = ConstantOfShape(s) two = Constant<value_float = 2.0>() v = Mul(w, two) y = MatMul(x, v) }"""
    path = save(text, s=[8, 4])
    graph = ro.read_graph(path)
    assert (sizes(graph), graph.fixed_ram) == ({"y": 32}, 64 + 16 + 128 + 4 + 128)
    assert ro.read_graph(path, training=True).fixed_ram == graph.fixed_ram + 128


def test_shapes_that_the_model_computes(save):
    text = """(float[batch, sequence, 8] x) => (y) <float[1, 1] m> {
        s = Shape(x) n = Gather(s, one) half = Div(n, two) square = Concat<axis = 0>(n, half)
        m = ConstantOfShape(square) y = Mul(m, m) }"""
    graph = ro.read_graph(save(text, one=[1], two=[2]), batch_size=3, dimensions={"sequence": 20})
    assert sizes(graph) == {"m": 800, "y": 800}


def test_several_and_optional_results(save):
    text = """(float[5, 2, 8] x) => (y) {
        a, b = Split<axis = 2, num_outputs = 2>(x) all, h = LSTM<hidden_size = 3>(a, w, r) y = Relu(h) }"""
    model = build(text, w=(1, 12, 4), r=(1, 12, 3))
    model.graph.node[1].output[0] = ""
    graph = ro.read_graph(save(model))
    assert sizes(graph) == {"a": 160, "b": 160, "h": 24, "y": 24}
    assert (graph.node("b").produced_by, graph.node("h").workspace) == ("a", 5 * 2 * 12 * 4)


@pytest.mark.parametrize(
    ("element", "size"), [("FLOAT16", 14), ("DOUBLE", 56), ("BOOL", 7), ("FLOAT8E5M2", 7), ("INT4", 4)]
)
def test_element_types(save, element, size):
    text = f"(float[7] x) => (y) {{ y = Cast<to = {getattr(TensorProto, element)}>(x) }}"
    assert sizes(ro.read_graph(save(text, opset=21))) == {"y": size}


def test_an_operator_defined_by_others(save):
    assert sizes(ro.read_graph(save("(float[7] x) => (y) { y = LessOrEqual(x, x) }", opset=13))) == {"y": 7}


def test_random_operators_run_once(save):
    text = """(float[8] x) => (y) {
        n = RandomNormal<shape = [8]>() a = Add(x, n) b = Mul(a, w) d = Dropout(b) y = Dropout(d, p, on) }"""
    path = save(text, w=(8,), p=np.float32(0.5), on=True)
    assert [node.id for node in ro.read_graph(path).nodes if not node.recomputable] == ["n", "y"]
    graph = ro.read_graph(path, training=True)
    assert [node.id for node in graph.nodes if not node.recomputable] == ["n", "d", "y"]
    assert saved(graph) == {"a", "d_saved", "y_saved"}


def test_functions_are_inlined(save):
    function = '<domain: "mine", opset_import: ["" : 18, "mine" : 1]> f (a) => (c) { b = %s(a) c = Exp(b) }'
    text = "(float[8] x) => (y) { h = mine.f(x) k = Add(h, w) y = mine.f(k) }"
    graph = ro.read_graph(save(text, functions=function % "Neg", w=(8,)))
    assert ([node.extra["op"] for node in graph.nodes], graph.fixed_ram) == (
        ["Neg", "Exp", "Add", "Neg", "Exp"],
        64,
    )
    with pytest.raises(GraphError, match="'f' calls itself"):
        ro.read_graph(save(text, functions=function % "mine.f", w=(8,)))


def test_a_function_keeps_its_own_opset(save):
    function = '<domain: "mine", opset_import: ["" : 13]> f (a) => (c) { c = ReduceMean<axes=[0]>(a) }'
    text = "(float[8, 3] x) => (y) { h = Add(x, w) k = mine.f(h) y = ReduceMean(k, axes) }"
    graph = ro.read_graph(save(text, functions=function, w=(3,), axes=np.array([1])))
    assert sizes(graph) == {"h": 96, "k": 12, "y": 4}


def test_an_axis_of_size_zero_is_empty_unless_every_input_would_be(save):
    path = save("(float[2, 0] past, float[2, 3] x) => (y) { y = Concat<axis=1>(past, x) }")
    assert sizes(ro.read_graph(path)) == {"y": 24}
    assert sizes(ro.read_graph(path, dimensions={"past:1": 5})) == {"y": 64}
    with pytest.raises(GraphError, match="batch_size"):
        ro.read_graph(save("(float[0, 3] x) => (y) { y = Relu(x) }"))


@pytest.mark.parametrize(
    ("step", "reads"),
    [
        ("AveragePool<kernel_shape=[2]>(h)", True),
        ('Pad<mode="reflect">(h, pads)', True),
        ('Pad<mode="edge">(h, pads)', True),
        ("Pad(h, pads)", False),
        ("GatherElements<axis=2>(h, picks)", True),
    ],
)
def test_gradients_that_read_their_input_as_in_pytorch(save, step, reads):
    text = f"(float[1, 1, 4] x) => (y) {{ h = Add(x, w) y = {step} }}"
    path = save(text, w=(4,), pads=np.array([0, 0, 1, 0, 0, 1]), picks=np.zeros((1, 1, 2), int))
    assert ("h" in saved(ro.read_graph(path, training=True))) == reads


def test_external_data_is_read_only_for_a_shape(tmp_path):
    path = tmp_path / "model.onnx"
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(build(MLP, **WEIGHTS), path, **external)
    whole = ro.read_graph(path, batch_size=2, training=True)
    (tmp_path / "data").unlink()
    assert ro.read_graph(path, batch_size=2, training=True) == whole
    onnx.save(build("(float[1, 8] x) => (y) { y = Expand(x, s) }", s=[3, 8]), path, **external)
    assert sizes(ro.read_graph(path)) == {"y": 96}
    (tmp_path / "data").unlink()
    with pytest.raises(GraphError, match=r"'s', which cannot be read from the file 'data'\. Put that file"):
        ro.read_graph(path)


@pytest.mark.parametrize("name", ["model.onnx", "model.pb"])
def test_no_command_overwrites_external_data(cli, tmp_path, name):
    model = build("(float[1, 8] x) => (y) { c = Constant<value = float[1] {1}>() y = Sum(x, c, w) }", w=(8,))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.ones(8, np.float32), "c"))
    external = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / name, save_as_external_data=True, **external)
    (tmp_path / "link").symlink_to("w")
    for output in (tmp_path / "w", tmp_path / "c", tmp_path / "link"):
        for command in (["convert"], ["solve", "--budget", "100%"]):
            status, _, error = cli(*command, tmp_path / name, "--output", output)
            assert (status, "also an input" in error, output.stat().st_size) == (2, True, 32)
    (tmp_path / "Sum").write_text("The model holds this name, but not as that of a file.")
    assert cli("convert", tmp_path / name, "--output", tmp_path / "Sum")[0] == 0


def test_a_file_past_the_limit_is_not_loaded(save):
    ro.read_graph(path := save(MLP, **WEIGHTS), batch_size=1)  # so that imports are not measured
    with path.open("wb") as file:
        file.truncate(2**31 + 1)
    tracemalloc.start()
    try:
        with pytest.raises(GraphError, match=r"over 2 GiB.*external data"):
            ro.read_graph(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
        path.unlink()


def test_the_limit_for_text_does_not_apply(save, monkeypatch):
    monkeypatch.setattr("remat_opt._support.reading.MAX_FILE_BYTES", 100)
    path = save(MLP, **WEIGHTS)
    assert ro.read_graph(path, batch_size=1).fixed_ram > 100


def test_other_names_and_overrides(save, tmp_path):
    path = save(MLP, **WEIGHTS)
    graph = ro.read_graph(path, batch_size=2)
    for name, data in {"m.pb": path.read_bytes(), "m.ONNX.gz": gzip.compress(path.read_bytes())}.items():
        (tmp_path / name).write_bytes(data)
        assert ro.read_graph(tmp_path / name, batch_size=2) == graph
    changed = ro.read_graph(path, batch_size=2, fixed_ram=5, seconds_per_cost=100)
    assert (changed.fixed_ram, changed.seconds_per_cost, changed.nodes) == (5, 100, graph.nodes)


@pytest.mark.parametrize("target", [[1, 12], [1, -1], [-1, 12]])
def test_a_fixed_batch_is_changed(save, target):
    path = save("(float[1, 3, 4] x) => (y) { f = Reshape(x, s) y = MatMul(f, w) }", s=target, w=(12, 2))
    graph = ro.read_graph(path, batch_size=5)
    assert (sizes(graph), graph.fixed_ram) == ({"y": 40}, 240 + 16 + 96)


def test_the_batch_goes_by_its_name_and_other_axes_by_position(save):
    path = save("(float[time, batch_size, ?] x) => (y) { y = Relu(x) }")
    assert sizes(ro.read_graph(path, batch_size=2, dimensions={"time": 3, "x:2": 5})) == {"y": 120}


def test_a_size_that_depends_on_data_must_be_stated(save):
    path = save("(float[4, 4] x) => (y) { n = NonZero(x) y = Neg(n) }")
    with pytest.raises(GraphError, match=r"'n' \(NonZero\).*input 'x'.*--dimension n:1=N"):
        ro.read_graph(path)
    assert sizes(ro.read_graph(path, dimensions={"n:1": 16})) == {"n": 256, "y": 256}


OPEN = "(float[batch, sequence] x) => (y) { y = Relu(x) }"
FIXED = "(float[1, 4] x) => (y) { y = Relu(x) }"
BRANCH = """(bool c, float[2] x) => (y) {
    y = If(c) <then_branch = a () => (float[2] p) { p = Neg(x) },
               else_branch = b () => (float[2] q) { q = Abs(x) }> }"""


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        (
            OPEN,
            {},
            GraphError,
            r'batch_size=N, dimensions={"sequence": N}.*--batch-size N --dimension sequence=N',
        ),
        (OPEN, {"dimensions": {"sequense": 8}}, OptionError, "Did you mean 'sequence'"),
        (OPEN, {"batch_size": 2, "dimensions": {"sequence": 8, "y:0": 1}}, OptionError, "Unknown dimension"),
        (OPEN, {"batch_size": 2, "dimensions": {"batch": 3}}, OptionError, "only one"),
        (OPEN, {"batch_size": 0}, OptionError, "whole number from 1"),
        (OPEN, {"dimensions": {"sequence": 1.5}}, OptionError, "whole number"),
        (OPEN, {"dimensions": ["sequence"]}, OptionError, "names and sizes"),
        (FIXED, {"dimensions": {"batch": 8}}, OptionError, "shapes are fixed"),
        (FIXED, {"training": "no"}, OptionError, "True or False"),
        (FIXED, {"training": True}, GraphError, "nothing to train"),
        (FIXED, {"encoding": "utf-8"}, OptionError, "--encoding.*is an ONNX model"),
        (FIXED, {"attributes": {"id": "name"}}, OptionError, r"\(--attribute\)"),
        (BRANCH, {}, GraphError, r"'y' \(If\) is control flow"),
        (FIXED.replace("Relu", "mine.Fused"), {}, GraphError, r"'y' \(Fused\) is in the domain 'mine'"),
        (FIXED.replace("Relu", "Rulu"), {}, GraphError, r"\(Rulu\) is in opset 18"),
        (FIXED.replace("Relu", "Identity"), {}, GraphError, "nothing to plan"),
        (FIXED.replace("Relu", "SplitToSequence"), {}, GraphError, "'y', which is a sequence"),
        (FIXED.replace("Relu(x)", "Relu(z)"), {}, GraphError, "'z', which no earlier node makes"),
        (FIXED.replace("y = ", "y = Neg(x) y = "), {}, GraphError, "a second time"),
        (FIXED.replace("Relu(x)", "MatMul(x, x)"), {}, GraphError, r"shapes \[1, 4\], \[1, 4\]"),
        (FIXED.replace("[1, 4]", "[]"), {}, GraphError, "not even a rank"),
        (FIXED.replace("float", "string"), {}, GraphError, "not a tensor of numbers"),
        ("(float[4] x, int64[2] s) => (y) { y = Reshape(x, s) }", {}, GraphError, "data in the input 's'"),
        (
            "(float[1, 4] x, float[4] z) => (y) { y = Add(x, z) }",
            {"batch_size": 2},
            OptionError,
            "not one size",
        ),
        (
            "(float[1, 4] x) => (y) { t = Transpose(x) y = MatMul(x, t) }",
            {"batch_size": 8},
            OptionError,
            r"fixed at 1, and node 'y' \(MatMul\) does not follow",
        ),
        (
            "(float[4] x, float s) => (y) { y = QuantizeLinear(x, s) }",
            {"training": True},
            GraphError,
            "before quantisation",
        ),
    ],
)
def test_refusals(save, text, options, error, message):
    with pytest.raises(error, match=message):
        ro.read_graph(save(text), **options)


def test_a_reshape_that_was_fixed_by_the_export_is_refused(save):
    path = save("(float[batch, 4] x) => (y) { f = Reshape(x, s) y = Relu(f) }", s=[1, 4])
    with pytest.raises(GraphError, match=r"'f' \(Reshape\) cannot take"):
        ro.read_graph(path, batch_size=8)


def test_files_that_are_no_model(save, tmp_path):
    with pytest.raises(GraphError, match="opset 999"):
        ro.read_graph(save(FIXED, opset=999))
    path = save(MLP, **WEIGHTS)
    for data, message in [
        (path.read_bytes()[:200], "cut short"),
        (gzip.compress(path.read_bytes())[:50], "gzip"),
        (b"", "empty"),
        (b'{"nodes": []}', "not an ONNX model"),
        (b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(data)
        with pytest.raises(GraphError, match=message):
            ro.read_graph(path)
    with pytest.raises(FileError):
        ro.read_graph(tmp_path / "absent.onnx")


def test_damage_gives_a_graph_or_one_of_our_errors(save):
    path = save(MLP, w=(8, 1), v=(1, 2))
    whole, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
        try:
            ro.read_graph(path, training=True, batch_size=2)
        except RematError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize("option", [{"training": True}, {"batch_size": 2}, {"dimensions": {"a": 1}}])
def test_its_options_are_refused_for_other_files(tmp_path, option):
    ro.write_graph(ro.examples.load("chain:2"), tmp_path / "graph.json")
    with pytest.raises(OptionError, match="is for ONNX models"):
        ro.read_graph(tmp_path / "graph.json", **option)


def test_it_is_an_extra_that_other_files_do_not_load(tmp_path):
    code = """
import sys, remat_opt as ro
ro.write_graph(ro.examples.load("chain:2"), "graph.json")
ro.solve("graph.json", "100%")
assert "onnx" not in sys.modules
sys.modules["onnx"] = None
try:
    ro.read_graph("model.onnx")
except ro.errors.MissingExtraError as error:
    print(error)
"""
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert ".[onnx]" in run.stdout


def test_commands(cli, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = save(MLP.replace("batch", "batch, time"), **WEIGHTS)
    assert cli("convert", path, "--training", "--batch-size", 32, "--dimension", "time=3")[0] == 0
    assert ro.read_graph("graph.json") == ro.read_graph(
        path, training=True, batch_size=32, dimensions={"time": 3}
    )
    for arguments, message in [
        (["info", path], "convert with --batch-size N --dimension time=N"),
        (["convert", path, "--dimension", "time"], "as in sequence=128"),
        (["convert", path, "--dimension", "time=1", "--dimension", "time=2"], "two sizes"),
        (["convert", path, "--output", "other.onnx"], "written as JSON"),
    ]:
        status, _, error = cli(*arguments)
        assert (status, message in " ".join(error.split())) == (2, True), error
    path = save(MLP.replace("batch", "16"), **WEIGHTS)
    assert json.loads(cli("info", path, "--json")[1])["operations"] == 3
    assert cli("solve", path, "--budget", "100%", "--output", "plan.json")[0] == 0
    assert cli("place", path, "plan.json", "--output", "arena.h")[0] == 0


def test_the_package_has_its_models():
    assert len(list(LIGHT.glob("*.onnx"))) >= 9


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_light_models_are_planned_and_placed(path):
    inference = ro.read_graph(path)
    expected = numpy_helper.to_array(onnx.load_tensor(str(path.with_name(f"{path.stem}_output_0.pb"))))
    assert [node.cost_ram for node in inference.nodes if node.output] == [expected.nbytes]
    training = ro.read_graph(path, training=True, batch_size=32)
    assert all(training.node(x.id).cost_ram == 32 * x.cost_ram for x in inference.nodes)
    for graph in (inference, training):
        plan = ro.solve(graph, "100%")
        assert_sound(graph, plan)
        placement = ro.place(graph, plan, budget=graph.budget_bytes("150%"), time_limit=0.2)
        assert plan.peak_ram <= graph.fixed_ram + placement.size <= placement.budget


def network(name):
    """A module, and the shape of one sample."""
    import torch
    from torch import nn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.ModuleList(), nn.Linear(32, 32)
            self.qkv.extend(nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            batch, length, _ = x.shape
            normal = self.norm(x)
            q, k, v = (f(normal).view(batch, length, 4, 8).transpose(1, 2) for f in self.qkv)
            weights = torch.softmax(q @ k.transpose(2, 3) / 8**0.5, -1)
            return x + self.out((weights @ v).transpose(1, 2).reshape(batch, length, 32))

    if name == "cnn":
        first = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)]
        rest = [nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4), nn.Sigmoid()]
        return nn.Sequential(*first, *rest), (3, 16, 16)
    return nn.Sequential(nn.Linear(8, 32), Attention(), nn.GELU(), Attention(), nn.Tanh()), (6, 8)


def export(module, sample, path, axes=None, mode="TRAINING"):
    import torch

    with warnings.catch_warnings(action="ignore"):  # this exporter is deprecated, but needs no other package
        torch.onnx.export(
            module,
            (torch.randn(2, *sample),),
            path,
            dynamo=False,
            opset_version=20,
            input_names=["x"],
            dynamic_axes=axes and {"x": axes},
            training=getattr(torch.onnx.TrainingMode, mode),
        )
    return path


def saved_by_autograd(module, x):
    import torch

    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(x)
    for tensor in (x, *module.parameters(), *module.buffers()):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("is_dynamic", [True, False])
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_gradients_read_what_autograd_saves(name, is_dynamic, tmp_path):
    need_module("torch")
    import torch

    module, sample = network(name)
    dimensions = {"sequence": 24} if is_dynamic and name == "transformer" else {}
    axes = dict(enumerate(["batch", *dimensions])) if is_dynamic else None
    path = export(module, sample, tmp_path / "model.onnx", axes)
    graph = ro.read_graph(path, training=True, batch_size=5, dimensions=dimensions)
    x = torch.randn(5, *dimensions.values(), *sample[len(dimensions) :])
    assert sum(graph.node(name).cost_ram for name in saved(graph)) == saved_by_autograd(module, x)
    gradients = graph.fixed_ram - ro.read_graph(path, batch_size=5, dimensions=dimensions).fixed_ram
    assert gradients == sum(weight.nbytes for weight in module.parameters())
    assert ro.constraints.Matching(layer="0").nodes(graph)[0] == graph.order[0]


def test_a_folded_normalisation_is_refused_for_training(tmp_path):
    need_module("torch")
    path = export(*network("cnn"), tmp_path / "model.onnx", mode="EVAL")
    with pytest.raises(GraphError, match="folded a batch normalisation"):
        ro.read_graph(path, training=True)
