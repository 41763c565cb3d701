"""TFLite models are read, planned and written back, and TFLite Micro's own interpreter runs the result."""

import gzip
import random
import warnings

import numpy as np
import pytest

import remat_opt as ro
from tests.support.checks import need_module
from tests.support.compiling import compile_and_run

need_module("ai_edge_litert")
need_module("tflite_micro")

from tests.support.tflite_models import Builder, branches, interpret, made, random_model, schema


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "model.tflite"


@pytest.fixture
def assert_planned(capfd):
    def check(path, placement):
        """Returns the interpreter's own arena."""
        placement.save(planned := path.with_name("planned.tflite"))
        (before, own), (after, arena) = interpret(path, capfd), interpret(planned, capfd)
        assert (after, arena) == (before, placement.size)
        return own

    return check


@pytest.mark.parametrize("seed", range(25))
def test_the_same_outputs_in_no_more_room(path, seed, assert_planned):
    placement = ro.place(random_model(path, seed))
    assert placement.size <= assert_planned(path, placement)


def test_a_better_order_is_found_and_written(path, assert_planned):
    graph = ro.read_graph(branches(path))
    assert (graph.base_peak, graph.fixed_ram) == (3 * 1600 + 32, 0)
    placement = ro.place(graph)
    assert (placement.size, assert_planned(path, placement)) == (1600 + 32 + 2 * 16, graph.base_peak)
    assert_planned(path, ro.place(graph, ro.solve(graph, "40%", reorder=True)))


def convert(path, layers, bits=8):
    """A Keras network on a small image, quantised by TensorFlow's converter."""
    need_module("tensorflow")
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    image = keras.Input((24, 24, 3), batch_size=1)
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(image, layers(keras.layers, image)))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[np.random.default_rng(0).random((1, 24, 24, 3), "f4")]]
    converter.inference_input_type = converter.inference_output_type = getattr(tf, f"int{bits}")
    if bits == 16:
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        ]
    path.write_bytes(converter.convert())
    return path


def test_an_int8_network_from_keras(path, assert_planned):
    def layers(k, image):
        x = k.Conv2D(8, 3, strides=2, activation="relu", padding="same")(image)
        x = k.Conv2D(16, 1)(k.DepthwiseConv2D(3, padding="same")(x))
        return k.Dense(4)(k.Flatten()(k.MaxPool2D()(x)))

    placement = ro.place(convert(path, layers))
    assert placement.size == 12 * 12 * (8 + 16) <= assert_planned(path, placement)


def unet(k, image):
    skip = k.Conv2D(4, 3, padding="same")(image)
    up = k.Conv2DTranspose(4, 2, strides=2)(k.Conv2D(8, 3, padding="same")(k.MaxPool2D()(skip)))
    return k.Conv2D(1, 1)(k.Concatenate()([skip, up]))


def pooled(k, image):
    return k.GlobalAveragePooling2D()(k.Conv2D(400, 3, strides=12)(image))


@pytest.mark.parametrize(("layers", "bits"), [(unet, 8), (unet, 16), (pooled, 8)])
def test_the_arena_has_room_for_a_quantised_kernels_sums(path, layers, bits, assert_planned):
    placement = ro.place(convert(path, layers, bits))
    assert placement.size <= assert_planned(path, placement)


def lstm(b, x):
    weights = [b.constant(np.full(shape, 0.01, "f4")) for shape in [(20, 8)] * 4 + [(20, 20)] * 4 + [20] * 4]
    states = [b.tensor([1, 20], isVariable=True) for _ in range(2)]
    inputs = [b.reshaped(x, [1, 3, 8]), *weights[:8], *[-1] * 3, *weights[8:], -1, -1, *states, *[-1] * 4]
    options = {"options": "UnidirectionalSequenceLSTMOptions", "fusedActivationFunction": 4}
    return b.run("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [1, 3, 20], **options)


def svdf(b, x):
    weights = [b.constant(np.full(shape, 0.1, "f4")) for shape in [(40, 24), (40, 3), 20]]
    return b.run(
        "SVDF", [x, *weights, b.tensor([1, 120], isVariable=True)], [1, 20], options="SVDFOptions", rank=2
    )


def reduced(kind):
    return lambda b, x: b.run(kind, [x, b.constant(np.array([1], "i4"))], [1], options="ReducerOptions")


def mirrored(b, x):
    return b.run(
        "MIRROR_PAD", [x, b.constant(np.array([[0, 0], [1, 1]], "i4"))], [1, 26], options="MirrorPadOptions"
    )


@pytest.mark.parametrize(
    "layer",
    [
        lstm,
        svdf,
        mirrored,
        *map(reduced, ["MEAN", "SUM", "REDUCE_MAX"]),
        lambda b, x: b.run("ADD_N", [x] * 3, [1, 24]),
    ],
)
def test_and_for_the_scratch_of_other_kernels(path, layer, assert_planned):
    b = Builder()
    placement = ro.place(b.save(path, layer(b, b.input(24))))
    assert placement.size <= assert_planned(path, placement)


def test_state_between_runs_is_outside_the_arena_and_keeps_its_order(path, assert_planned):
    b = Builder()
    start = Builder()
    start.model, x = b.model, b.input(10)
    for builder in (start, b):
        handle = builder.run(
            "VAR_HANDLE", [], [], options="VarHandleOptions", sharedName="state", container=""
        )
        builder.graph.tensors[handle].type = schema.TensorType.RESOURCE
    start.run("ASSIGN_VARIABLE", [0, start.constant(np.ones((1, 10), "f4"))])
    b.model.subgraphs.append(start.graph)
    b.run("CALL_ONCE", [], options="CallOnceOptions", initSubgraphIndex=1)
    earlier = b.run("READ_VARIABLE", [handle], [1, 10])
    b.run("ASSIGN_VARIABLE", [handle, x])
    graph = ro.read_graph(b.save(path, b.dense(b.joined(b.dense(x, 200), earlier), 2)))
    assert graph.fixed_ram == 40
    assert_planned(path, ro.place(graph))


def test_weights_are_aligned_and_a_second_plan_replaces_the_first(path):
    ro.place(random_model(path, 1)).save("once.tflite")
    ro.place("once.tflite").save("twice.tflite")
    data = np.fromfile("twice.tflite", np.uint8)
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    assert len(model.metadata) == 1
    assert {(x.data.ctypes.data - data.ctypes.data) % 16 for x in model.buffers if x.data is not None} == {0}


def test_weights_after_the_flatbuffer_are_brought_along(path, assert_planned, capfd):
    b = Builder()
    y, buffer = b.dense(b.input(4), 4), b.model.buffers[-1]
    expected, data = interpret(b.save(path, y), capfd), buffer.data.tobytes()
    buffer.data, buffer.offset, buffer.size = None, 4096, len(data)
    path.write_bytes(b.save(path, y).read_bytes().ljust(4096, b"\0") + data)
    ro.place(path).save(path.with_name("planned.tflite"))
    assert interpret(path.with_name("planned.tflite"), capfd) == expected


def test_weights_count_only_if_they_are_in_ram(path):
    assert ro.read_graph(branches(path), weights_in_flash=False).fixed_ram == 4 * 3 * (8 * 400 + 400 * 4)


def test_the_header_holds_the_operators_and_the_weights(path):
    b = Builder()
    ro.place(b.save(path, b.joined(x := b.input(2), b.constant(np.array([[2.5]], "f4")), x))).save("plan.h")
    done = compile_and_run("""#include <stdio.h>\n#include <string.h>\n#include "plan.h"\nint main(void) {
        const remat_call *call = &remat_calls[0];
        float weight;
        while (call->op != REMAT_OP_CONCATENATION) call++;
        memcpy(&weight, remat_weights.bytes + call->inputs[1].offset, 4);
        printf("%s %d %.1f %d %s", call->attributes[0].name, (int)call->attributes[0].integers[0], weight,
            call->inputs[2].offset == remat_inputs[0].offset, remat_outputs[0].value->name);
        return 0; }""")
    assert done.stdout == "axis 1 2.5 1 t2"


def test_what_tflite_micro_cannot_follow_is_refused(path):
    b = Builder()
    skip = b.dense(x := b.input(4), 100)
    graph = ro.read_graph(
        b.save(path, b.dense(b.joined(b.dense(b.dense(b.dense(skip, 4), 400), 4), skip), 1), x)
    )
    storage = ro.Storage(read_bandwidth=1e15, write_bandwidth=1e15)
    for placement, cause in [
        (ro.place(graph, ro.solve(graph, "90%")), "reruns 't2'"),
        (ro.place(graph, ro.solve(graph, "90%", storage=storage)), "pages"),
        (ro.place(graph, alignment=4), "alignment of 16"),
        (ro.place("example:chain:2"), "Only a graph that was read from a .tflite"),
    ]:
        with pytest.raises(ro.RematError, match=cause):
            placement.save("planned.tflite")
    assert not path.with_name("planned.tflite").exists()


def test_commands(path, cli):
    branches(path)
    status, out, _ = cli("place", path, "--output", "a.tflite")
    assert (status, "in a better order" in out) == (0, True)
    assert cli("place", path, "--output", path)[0] == 2
    status, _, error = cli("place", path, "--budget", 1000)
    assert (status, "664 B over the budget" in error, "no reruns or paging can help" in error) == (
        1,
        True,
        True,
    )
    assert "--output" in cli("place", path, "b.tflite")[2]
    assert cli("convert", path)[0] == 0
    assert "--model" in cli("place", "graph.json", "--output", "b.tflite")[2]
    assert cli("place", "graph.json", "--model", path, "--output", "b.tflite")[0] == 0
    assert path.with_name("a.tflite").read_bytes() == path.with_name("b.tflite").read_bytes()


def test_other_names_and_gzip(path):
    graph = ro.read_graph(branches(path))
    path.with_name("model.bin").write_bytes(path.read_bytes())
    path.with_name("model.tflite.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert ro.read_graph("model.bin") == ro.read_graph("model.tflite.gz") == graph


def test_refusals(path):
    b = Builder()
    y = b.run("WHILE", [b.input(2)], [1, 2], options="WhileOptions")
    with pytest.raises(ro.GraphError, match="WHILE, so what runs depends on the data"):
        ro.read_graph(b.save(path, y))
    b = Builder()
    b.model.subgraphs *= 2
    with pytest.raises(ro.GraphError, match="several signatures"):
        ro.read_graph(b.save(path, b.dense(b.input(2), 2)))
    with pytest.raises(ro.OptionError, match="is for ONNX models"):
        ro.read_graph(branches(path), training=True)
    b = Builder()
    y = b.run("CUSTOM", [b.input(2)], [1, 2])
    b.model.operatorCodes[0].customCode = "npu"
    b.model.metadata = [made("Metadata", name="OfflineMemoryAllocation")]
    with pytest.raises(ro.OptionError, match="already has a memory plan"):
        ro.place(b.save(path, y)).save("planned.tflite")


def test_damage_gives_a_file_or_one_of_our_errors(path):
    whole, rng, refused = random_model(path, 2).read_bytes(), random.Random(0), 0
    for attempt in range(150):
        data = bytearray(whole[: rng.randrange(len(whole))] if attempt % 10 == 0 else whole)
        for _ in range(3):
            data[-rng.randrange(min(len(data), 2500))] = rng.choice([0, 1, 7, 255])
        path.write_bytes(data)
        try:
            with warnings.catch_warnings(action="ignore"):
                placement = ro.place(path, time_limit=0.05)
                placement.save("plan.h")
                placement.save("planned.tflite")
        except ro.RematError:
            refused += 1
    assert 30 < refused < 150
