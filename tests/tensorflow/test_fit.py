"""A wrapped Keras model, against a plain one with the same seeds."""

import gc
import sys

import numpy as np
import pytest

import remat_opt as ro
from tests.support.checks import need_module

need_module("tensorflow")

import keras
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context

import remat_opt.tensorflow as rtf
from tests.support.keras_models import (
    compare_fits,
    growth_in_fit,
    in_fresh_process,
    padded_losses,
    pointwise,
    with_default_settings,
)

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(size=(100, 8)).astype("float32"), RANDOM.integers(3, size=100)
LOSS = "sparse_categorical_crossentropy"
QUICK = {"gap": 0.5}


def deep(*first):
    hidden = [layers.Dense(16, "tanh", use_bias=False) for _ in range(7)]
    return keras.Sequential([keras.Input((8,)), *first, *hidden, layers.Dense(3, "softmax")])


def assert_trains_alike(build, train, budget="80%"):
    """Returns the wrapped model."""
    runs = []
    for is_wrapped in (False, True):
        keras.utils.set_random_seed(0)
        model = rtf.wrap(build(), budget, **QUICK) if is_wrapped else build()
        logs = train(model)
        runs.append([*tf.nest.flatten(logs), *model.variables, *model.optimizer.variables])
    for theirs, ours in zip(*runs, strict=True):
        np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=1e-4, atol=1e-5)
    assert 0 < model.plan.peak_ram <= model.graph.budget_bytes(budget)
    return model


def test_fit_with_a_smaller_last_batch_then_save_and_load(tmp_path):
    def build():
        first = layers.Dense(16, use_bias=False, kernel_regularizer="l2", activity_regularizer="l1")
        return deep(first, layers.BatchNormalization(), layers.Dropout(0.3))

    def train(model):
        model.compile("adam", LOSS, metrics=["accuracy"])
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch)),
            keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        ]
        options = {"validation_split": 0.2, "class_weight": {0: 1, 1: 2, 2: 3}, "callbacks": callbacks}
        history = model.fit(X, LABELS, batch_size=32, epochs=2, verbose=0, **options).history
        return history, model.predict_on_batch(X)

    model = assert_trains_alike(build, train, "70%")
    assert ro.explain(model.graph, model.plan).recomputed
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


def test_a_dataset_with_dicts_several_outputs_and_several_steps_a_call():
    def build():
        inputs = {"x": keras.Input((8,), name="x"), "words": keras.Input((2,), dtype="int32", name="words")}
        words = layers.Flatten()(layers.Embedding(5, 4)(inputs["words"]))
        kind = deep()(layers.Dense(8, trainable=False)(inputs["x"]) + words)
        return keras.Model(inputs, {"kind": kind, "size": layers.Dense(1)(kind)})

    def train(model):
        # Keras's own traced steps do not agree with each other on the logs of each output.
        settings = {"steps_per_execution": 2} if hasattr(model, "plan") else {"run_eagerly": True}
        model.compile("rmsprop", {"kind": LOSS, "size": "mse"}, **settings)
        inputs = {"x": X, "words": (X[:, :2] > 0).astype("int32")}
        data = tf.data.Dataset.from_tensor_slices((inputs, {"kind": LABELS, "size": X[:, :1]}, abs(X[:, 0])))
        return model.fit(data.batch(30), epochs=2, shuffle=False, verbose=0).history

    assert_trains_alike(build, train)


class Penalised(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.graph = deep(), "its own"

    def call(self, x):
        result = self.body(x)
        self.add_loss(tf.reduce_mean(result**2))
        return result


class OwnStep(keras.Sequential):
    @tf.function
    def train_step(self, data):
        with tf.GradientTape() as tape:
            error = tf.reduce_mean((self(data[0], training=True) - 1) ** 2)
        self.optimizer.apply(tape.gradient(error, self.trainable_weights), self.trainable_weights)
        if error > 0.1:  # which needs autograph
            error = 2 * error
        return {"loss": error}


def on_batches(model, optimizer="sgd"):
    model.compile(optimizer, LOSS)
    return [model.train_on_batch(X, LABELS) for _ in range(3)]


def test_a_subclassed_model_is_built_by_its_first_batch_and_keeps_its_attributes():
    losses = []
    for is_wrapped in (False, True):
        keras.utils.set_random_seed(0)
        model = rtf.wrap(Penalised(), "80%", **QUICK) if is_wrapped else Penalised()
        losses.append(on_batches(model))
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert (model.graph, model.plan.overhead > 0) == ("its own", True)
    assert model.train_function.graph.fingerprint == model.plan.fingerprint


def test_a_train_step_of_its_own():
    assert_trains_alike(lambda: OwnStep([keras.Input((8,)), deep()]), on_batches)


def test_mixed_precision_with_its_loss_scale():
    def build():
        hidden = [layers.Dense(16, "tanh", use_bias=False, dtype="mixed_float16") for _ in range(7)]
        return keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(3, "softmax")])

    def train(model):
        return on_batches(model, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))

    assert_trains_alike(build, train, "90%")


def test_compiling_again_plans_again():
    def train(model):
        first = on_batches(model)
        model.layers[0].trainable = False
        return first, on_batches(model)

    assert_trains_alike(deep, train)


@pytest.mark.parametrize("budget", ["80%", "52kB"])
def test_a_saved_plan_is_followed_and_a_smaller_batch_stays_within_it(tmp_path, budget):
    def named():
        keras.backend.clear_session()  # operations are named after the layers
        return deep()

    first = rtf.wrap(named(), budget, **QUICK)
    on_batches(first)
    first.plan.save(tmp_path / "plan.json")
    second = rtf.wrap(named(), plan=tmp_path / "plan.json")
    on_batches(second)
    second.train_on_batch(X[:99], LABELS[:99])
    assert second.plan.overhead > 0
    assert list(second.plan.schedule) == list(first.plan.schedule)


def test_convolutions_that_onednn_would_fuse_train_alike():
    np.testing.assert_allclose(*in_fresh_process(True, padded_losses, "70%"), rtol=1e-4)


def test_the_measured_peak_falls():
    (plain, _), (requested, predicted) = in_fresh_process(False, compare_fits, ["60%"])
    assert requested < 1.03 * predicted < 0.7 * plain


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_process_stays_within_a_budget_in_bytes():
    run = with_default_settings(growth_in_fit, pointwise, 32, "320MiB")
    assert 0.85 * run.planned < run.grown < 320 * 2**20


def test_a_large_budget_counts_the_runtime_and_its_saved_plan_is_followed():
    def trained(*budget, **options):
        keras.backend.clear_session()
        model = rtf.wrap(deep(), *budget, **options)
        on_batches(model)
        return model

    small, large, huge = map(trained, ("1MiB", "1GiB", "8GiB"))
    assert small.graph.fixed_ram < 2**20 < large.graph.fixed_ram < huge.graph.fixed_ram  # which counts Numba
    for model in (small, large, huge):
        assert trained("1GiB", plan=model.plan).plan.peak_ram == model.plan.peak_ram


def test_a_budget_that_holds_only_the_tensors_gives_a_warning(monkeypatch):
    monkeypatch.setattr("remat_opt.tensorflow.process._LIBRARY_BYTES", 2**31)
    model = rtf.wrap(deep(), "1GiB")
    with pytest.warns(RuntimeWarning, match="may exceed it"):
        on_batches(model)
    assert model.plan.peak_ram < 2**20


def test_a_step_keeps_no_graph_in_python_and_leaves_the_runtime_with_its_model():
    def held():
        gc.collect(), gc.collect()
        graphs = [x.name for x in gc.get_objects() if type(x).__name__ == "FuncGraph"]
        functions = [x for x in context.context().list_function_names() if x.startswith("planned_step")]
        return graphs.count("train_step") + graphs.count("planned_step"), len(functions)

    graphs, functions = held()
    model = rtf.wrap(deep(), "80%", **QUICK)
    on_batches(model)
    assert held() == (graphs, functions + 1)
    del model
    assert held() == (graphs, functions)


def test_silu_and_convolutions_train_alike():
    def build():
        blocks = [layers.Conv1D(8, 3, padding="same", activation="silu") for _ in range(5)]
        head = [layers.Flatten(), layers.Dense(3, "softmax")]
        return keras.Sequential([keras.Input((8,)), layers.Reshape((8, 1)), *blocks, *head])

    assert assert_trains_alike(build, on_batches, "70%").plan.overhead > 0


@pytest.mark.parametrize("setting", ["run_eagerly", "jit_compile"])
def test_settings_that_no_plan_can_follow_are_refused(setting):
    model = rtf.wrap(deep(), "80%")
    model.compile("sgd", LOSS, **{setting: True})
    with pytest.raises(ro.OptionError, match=f"{setting}=True"):
        model.train_on_batch(X, LABELS)


def test_so_are_a_strategy_and_a_ragged_batch():
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        model = rtf.wrap(deep(), "80%")
        model.compile("sgd", LOSS)
    with pytest.raises(ro.OptionError, match="one device"):
        model.fit(X, LABELS, verbose=0)
    model = rtf.wrap(deep(), "80%")
    model.compile("sgd", LOSS)
    with pytest.raises(ro.TraceError, match="agged"):
        model.fit(tf.data.Dataset.from_tensors((tf.RaggedTensor.from_tensor(X), LABELS)), verbose=0)


def test_errors_come_before_any_update_and_name_the_remedy():
    model = rtf.wrap(deep(), "1%")
    before = model.get_weights()
    with pytest.raises(ro.NoPlanError, match="larger share"):
        on_batches(model)
    np.testing.assert_equal(model.get_weights(), before)
    looped = keras.Sequential([keras.Input((8,)), layers.Reshape((4, 2)), layers.LSTM(3)])
    with pytest.raises(ro.TraceError, match="unroll=True"):
        on_batches(rtf.wrap(looped, "80%"))


def test_an_activation_whose_size_depends_on_the_data_is_refused():
    class Selecting(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return tf.reduce_sum(tf.tanh(tf.boolean_mask(y_pred, y > 0)))

    with pytest.raises(ro.TraceError, match="depends on the data"):
        on_batches(rtf.wrap(Selecting([keras.Input((8,)), layers.Dense(3)]), "100%"))
