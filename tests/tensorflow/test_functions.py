import numpy as np
import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("tensorflow")

import keras
import tensorflow as tf

import remat_opt.tensorflow as rtf
from remat_opt.tensorflow.kernels import flops
from tests.support.keras_models import BLOCKS, activation_peaks, compare_steps, in_fresh_process


@pytest.mark.parametrize(("name", "budget"), [("VGG16", "85%"), ("MobileNetV2", "70%"), ("ResNet50", "50%")])
def test_keras_applications_are_planned(name, budget):
    model = getattr(keras.applications, name)(weights=None)
    graph = rtf.from_keras(model, batch_size=256)
    result = ro.solve(graph, budget, gap=1e-3)
    assert (result.status, result.overhead > 0) == ("optimal", True)
    weights = sum(np.prod(w.shape) for w in [*model.weights, *model.trainable_weights])
    assert graph.fixed_ram == 4 * (weights + 256 * 224 * 224 * 3)


def test_vgg16_has_the_published_sizes():
    floats = []
    for side, channels, layers in ((224, 64, 2), (112, 128, 2), (56, 256, 3), (28, 512, 3), (14, 512, 3)):
        floats += [side**2 * channels] * layers + [(side // 2) ** 2 * channels]
    floats += [7 * 7 * 512, 4096, 4096, 1000]
    graph = rtf.from_keras(keras.applications.VGG16(weights=None), batch_size=256)
    assert [node.cost_ram for node in graph.nodes[:22]] == [256 * 4 * count for count in floats]


@pytest.fixture
def nested():
    inner = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(8, name="d"), keras.layers.Dropout(0.5, name="p")], name="in"
    )
    left, right = keras.Input((8,)), keras.Input((8,))
    joined = keras.layers.Concatenate(name="join", dtype="float16", autocast=False)(
        [inner(left), inner(right)]
    )
    return keras.Model([left, right], joined)


def test_nested_models_shared_layers_and_dtypes(nested):
    graph = rtf.from_keras(nested, batch_size=10)
    sizes = {node.id: node.cost_ram for node in graph.nodes if not node.backward}
    masks = {"in/p:held": 80, "in#2/p:held": 80}
    assert (
        sizes == {"in/d": 320, "in/p": 320, "in#2/d": 320, "in#2/p": 320, "join": 320, "<loss>": 40} | masks
    )
    assert graph.fixed_ram == 2 * 320 + 2 * 4 * (64 + 8)
    assert {node.id for node in graph.nodes if not node.recomputable} == {"in/p", "in#2/p"}


@pytest.mark.parametrize("kind", BLOCKS)
def test_layers_count_what_they_hold_inside(kind):
    by_layer, by_operation = activation_peaks(kind)
    assert by_layer == pytest.approx(by_operation, rel=0.25)


def test_the_graph_of_inference(nested):
    graph = rtf.from_keras(nested, batch_size=10, training=False)
    assert [(x.id, x.cost_ram, x.output) for x in graph.nodes] == [
        ("in/d", 320, False),
        ("in#2/d", 320, False),
        ("join", 320, True),
    ]
    assert set(graph.edges) == {("in/d", "join"), ("in#2/d", "join")}  # dropout passes its input on
    assert graph.fixed_ram == 2 * 320 + 4 * (64 + 8)
    assert rtf.from_keras(nested, 10, training=False, weights_in_flash=True).fixed_ram == 2 * 320


def test_inference_keeps_an_early_output_and_counts_what_a_layer_holds():
    layers, inputs = keras.layers, keras.Input((100, 4))
    early = layers.BatchNormalization(name="norm")(layers.Dense(4, "relu", name="dense")(inputs))
    late = layers.Flatten()(layers.MultiHeadAttention(1, 4, dropout=0.5, name="attention")(early, early))
    model = keras.Model(inputs, [early, layers.Dense(1, name="head")(late)])
    graph = rtf.from_keras(model, 10, training=False, weights_in_flash=True)
    outputs = model(np.ones((10, 100, 4)), training=False)
    assert [x.cost_ram for x in graph.nodes if x.output] == [x.numpy().nbytes for x in outputs]
    assert graph.order == ("dense", "norm", "attention", "head")
    assert all(x.recomputable and not x.backward for x in graph.nodes)
    assert graph.node("dense").workspace == 0
    assert graph.node("norm").workspace < 100  # a few numbers for each channel
    scores = 4 * 10 * 100 * 100
    assert scores <= graph.node("attention").workspace < 2.2 * scores  # Keras transposes them
    assert ro.solve(graph, "100%").peak_ram == graph.base_peak


def test_only_what_is_never_written_stays_in_flash(nested):
    weight, count = tf.Variable(tf.ones((8, 8))), tf.Variable(tf.zeros(8))

    def infer(x):
        count.assign_add(x[0])
        return x @ weight @ np.ones((8, 8), "float32")

    assert rtf.from_function(infer, tf.TensorSpec((2, 8)), weights_in_flash=True).fixed_ram == 4 * (16 + 8)
    with pytest.raises(ro.OptionError, match="training=False"):
        rtf.from_keras(nested, weights_in_flash=True)
    with pytest.raises(ro.OptionError, match="True or False"):
        rtf.from_keras(nested, training="no")
    with pytest.raises(ro.TraceError, match="nothing to plan"):
        rtf.from_keras(keras.Sequential([keras.Input((2, 2)), keras.layers.Flatten()]), training=False)


def test_silu_takes_what_its_formula_does():
    spec = tf.TensorSpec((1000,))
    silu = rtf.from_function(lambda x: tf.nn.silu(x + 1), spec)
    assert [x.cost_ram for x in silu.nodes if x.cost_ram > 4] == [
        4000
    ] * 4  # x + 1, by beta, sigmoid, product
    assert not any("IdentityN" in str(x.id) for x in silu.nodes)


def test_a_custom_gradient_is_kept_inside_and_around_a_wrapped_function():
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda gradient: 3 * gradient

    def forward(x):
        for _ in range(6):
            x = tf.nn.silu(x + 1)
        return tf.reduce_sum(rounded(x))

    def gradient_of(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x)
        return tape.gradient(result, x)

    x = tf.linspace(-2.0, 2.0, 1000)
    inside = rtf.wrap(lambda x: gradient_of(forward, x), "70%", [x], gap=0.5)
    assert inside.plan.overhead > 0
    np.testing.assert_allclose(inside(x), gradient_of(forward, x), rtol=1e-4, atol=1e-6)
    around = rtf.wrap(lambda x: rounded(x * x), "100%", [x])
    np.testing.assert_allclose(gradient_of(around, x), 6 * x, rtol=1e-6)


def test_importing_leaves_the_model_as_it_was():
    lstm = keras.layers.LSTM(4, dropout=0.5, activity_regularizer="l2")
    model = keras.Sequential([keras.Input((1000, 4)), keras.layers.BatchNormalization(), lstm])
    before = [variable.numpy() for variable in model.variables]
    assert rtf.from_keras(model).node(f"{lstm.name}:held").cost_ram > 1000 * 4 * 4 * 4  # its four gates
    assert (lstm.unroll, model.losses) == (False, [])
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tf.einsum("bij,bkj->bik", x, x), 2 * 3 * 8 * 8 * 8),
        (lambda x: tf.einsum("...ij,...kj->...ik", x[:1], x), 2 * 3 * 8 * 8 * 8),
        (tf.function(lambda x: x @ x), 2 * 3 * 8 * 8 * 8),
        (lambda x: tf.linalg.inv(x), 2 * 3 * 8 * 8 * 8),
        (lambda x: tf.linalg.triangular_solve(x, x), 3 * 8 * 8 * 8),
        (lambda x: tf.signal.rfft2d(x), 5 * 3 * 64 * 6),
        (lambda x: tf.nn.max_pool2d(x[..., None], 3, 1, "SAME"), 3 * 64 * 9),
    ],
)
def test_heavy_operations_have_flops(function, expected):
    graph = tf.function(lambda x: function(x)).get_concrete_function(tf.TensorSpec((3, 8, 8))).graph
    assert sum(map(flops, graph.get_operations())) == expected


def test_measured_layer_times(nested):
    assert rtf.from_keras(nested, layer_times={"d": (3, 4), "p": 1, "join": 0}).base_cost == 2 * (7 + 3)
    with pytest.raises(ro.OptionError, match="'join'"):
        rtf.from_keras(nested, layer_times={"d": 3, "p": 1})


@pytest.mark.parametrize("onednn", [False, True])
def test_a_wrapped_step_gives_the_plain_results_in_the_planned_memory(onednn):
    plain, wrapped = in_fresh_process(onednn, compare_steps, ["55%"])
    for ours, theirs in zip(wrapped.values, plain.values, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    assert wrapped.requested < 1.03 * wrapped.predicted < 0.75 * plain.requested
    assert wrapped.in_chunks < 0.8 * plain.in_chunks
    assert plain.in_chunks - wrapped.in_chunks > wrapped.planned_fall / 2
    if not onednn:  # whose convolutions need less scratch space than is planned for
        assert wrapped.requested > 0.9 * wrapped.predicted  # an operation may reuse its input's buffer


def test_stateful_and_random_operations_run_once_and_nested_functions_work():
    counter, inner = tf.Variable(0.0), tf.function(tf.sin)

    def step(x):
        counter.assign_add(1.0)
        return inner(x) + counter + 0 * tf.random.uniform(x.shape), None

    spec = tf.TensorSpec((4,))
    once = {node.extra["op"] for node in rtf.from_function(step, spec).operations if not node.recomputable}
    assert {"AssignAddVariableOp", "RandomUniform"} <= once
    wrapped = rtf.wrap(step, "100%", [spec])
    assert [wrapped(tf.zeros(4))[0].numpy().tolist() for _ in range(2)] == [[1] * 4, [2] * 4]
    with pytest.raises(TypeError):
        wrapped(tf.zeros(5))


def test_shapes_are_checked_inside_another_function():
    wrapped = rtf.wrap(lambda x: tf.reduce_sum(x) / x.shape[0], "100%", [tf.TensorSpec((4,))])
    outer = tf.function(lambda x: wrapped(x), input_signature=[tf.TensorSpec((None,))])
    assert outer(tf.ones(4)) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[5\].*\[4\]"):
        outer(tf.ones(5))
    with pytest.raises(TypeError):
        tf.function(lambda x: wrapped(x))(tf.ones(5))


def test_a_model_with_specs_is_wrapped_as_a_function():
    model, x = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), tf.ones((3, 4))
    np.testing.assert_allclose(rtf.wrap(model, "100%", [x])(x), model(x), rtol=1e-6)


def test_moving_operations_keeps_reads_and_writes_in_order():
    counter, spec = tf.Variable(0.0), tf.TensorSpec((4,))

    def step(x):
        counter.assign(tf.reduce_sum(x))
        return x + counter

    assert rtf.wrap(step, "200%", [spec], reorder=True)(tf.ones(4)).numpy().tolist() == [5] * 4


def test_errors_name_the_operation_and_the_remedy():
    with pytest.raises(ro.TraceError, match=r"'x:0'.*the batch too"):
        rtf.from_function(lambda x: x * x, tf.TensorSpec((None, 4)))
    with pytest.raises(ro.TraceError, match=r"'cond'.*tf\.where"):
        rtf.from_function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x), tf.TensorSpec(()))
    lstm = keras.Sequential([keras.Input((3, 4)), keras.layers.LSTM(2)])
    with pytest.raises(ro.TraceError, match="unroll=True"):
        rtf.from_function(lambda x: lstm(x), tf.TensorSpec((2, 3, 4)))
    with pytest.raises(ro.TraceError, match=r"'free'.*every input dimension"):
        rtf.from_keras(keras.Sequential([keras.Input((None, 4), name="free"), keras.layers.Dense(2)]))


def test_a_nested_function_counts_what_it_holds():
    def spread(x):
        return tf.reduce_sum(tf.sin(x[:, None] * x), axis=0)

    spec = tf.TensorSpec((100,))
    inline, nested = (rtf.from_function(lambda x, f=f: f(x), spec) for f in (spread, tf.function(spread)))
    assert len(nested.operations) == 1
    assert nested.base_peak == pytest.approx(inline.base_peak, rel=0.01)
    assert nested.base_peak > 2 * 4 * 100 * 100


def test_a_layer_that_cannot_be_traced_is_refused():
    eager = keras.layers.Lambda(lambda x: x * x.numpy().max(), output_shape=(4,), name="eager")
    with pytest.raises(ro.TraceError, match=r"'eager'.*from_function"):
        rtf.from_keras(keras.Sequential([keras.Input((4,)), eager]))
