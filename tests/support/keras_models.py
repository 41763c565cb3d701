"""Small Keras models and training steps, and their peaks by the allocator's own count."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from remat_opt.tensorflow import from_function, from_keras, wrap


class Run(NamedTuple):
    values: list  # results and variables, after each of three steps
    predicted: int | None
    planned_fall: int | None
    requested: int
    in_chunks: int


def in_fresh_process(onednn, function, *arguments):
    """TensorFlow chooses its kernels as it starts: by default, oneDNN's on some processors only."""
    # Its default CPU allocator keeps no statistics.
    with mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS=str(int(onednn)), TF_CPU_ALLOCATOR_USE_BFC="true"):
        return with_default_settings(function, *arguments)


def with_default_settings(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Growth(NamedTuple):
    grown: int
    planned: int | None
    first_seconds: float
    seconds: float  # of the quickest later step
    loss: float  # of the first step


def growth_in_fit(build, batch, budget):
    """How far four steps of `fit` raise the peak RSS, from before the model is built. Linux only."""
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).random((2 * batch, 96, 96, 3), dtype="float32")
    before = _resident_bytes("VmRSS")
    model = wrap(build(), budget) if budget else build()
    model.compile("adam", "sparse_categorical_crossentropy")
    times, losses = [time.perf_counter()], []

    def note(batch, logs):
        times.append(time.perf_counter())
        losses.append(logs["loss"])

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
    model.fit(images, np.arange(2 * batch) % 10, batch, epochs=2, verbose=0, callbacks=callbacks)
    first, *later = np.diff(times)
    planned = model.plan.peak_ram if budget else None
    return Growth(_resident_bytes("VmHWM") - before, planned, first, min(later), losses[0])


def _resident_bytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


def pointwise():
    """Activations of many sizes, which fragment a heap, and little arithmetic."""
    hidden = [keras.layers.Dense(width, "relu", use_bias=False) for width in [*range(8, 24, 2)] * 2]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((96, 96, 3)), *hidden, *head])


def application(name):
    return getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3), classes=10)


def compare_steps(budgets):
    """A run of the plain step, then one of the wrapped step at each budget."""
    runs = []
    for budget in (None, *budgets):
        model, step, arguments = cnn_step()
        function = wrap(step, budget, arguments, gap=0.01) if budget else tf.function(step)
        values = [
            tensor.numpy()
            for _ in range(3)
            for tensor in tf.nest.flatten([function(*arguments), [*model.variables]])
        ]
        predicted = function.plan.peak_ram - function.graph.fixed_ram if budget else None
        planned_fall = function.graph.base_peak - function.plan.peak_ram if budget else None
        measured = requested_bytes(function, arguments), chunk_bytes(function, arguments)
        runs.append(Run(values, predicted, planned_fall, *measured))
    return runs


def cnn_step(batch=32, size=32, depth=14):
    """Returns the model, its step, and arguments. Every call builds the same weights and seeds."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    blocks = [
        (
            layers.Conv2D(16, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dropout(0.2, seed=n),
        )
        for n in range(depth)
    ]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    model = keras.Sequential(
        [keras.Input((size, size, 3)), *(layer for block in blocks for layer in block), *head]
    )

    def step(images, labels):
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(
                keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
            )
        return {"loss": loss, "gradients": tape.gradient(loss, model.trainable_variables)}

    return model, step, (tf.random.normal((batch, size, size, 3)), tf.range(batch) % 10)


def compare_fits(budgets):
    """The bytes that `train_on_batch` requests: plain, then at each budget beside what was planned."""
    peaks = []
    for budget in (None, *budgets):
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(64, "tanh") for _ in range(12)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        if budget:
            wrap(model, budget, gap=0.05)
        requested = requested_bytes(model.train_on_batch, (tf.ones((4096, 64)), tf.ones((4096, 1))))
        peaks.append((requested, model.plan.peak_ram - model.graph.fixed_ram if budget else None))
    return peaks


def padded_losses(budget):
    """Plain, then wrapped. oneDNN fuses a padding with its convolution, and that with its bias."""
    losses, layers = [], keras.layers
    for is_wrapped in (False, True):
        keras.utils.set_random_seed(0)
        blocks = [
            x for _ in range(4) for x in (layers.ZeroPadding2D(), layers.Conv2D(4, 3, activation="silu"))
        ]
        model = keras.Sequential([keras.Input((8, 8, 3)), *blocks, layers.Flatten(), layers.Dense(1)])
        model.compile("sgd", "mse")
        if is_wrapped:
            wrap(model, budget, gap=0.5)
        losses.append([model.train_on_batch(np.ones((8, 8, 8, 3)), np.ones(8)) for _ in range(3)])
    return losses


def _transformer(x, unroll):
    layers = keras.layers
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
    return layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))


def _norms(x, unroll):
    for norm in (keras.layers.BatchNormalization(), keras.layers.GroupNormalization(4)):
        x = keras.layers.Dropout(0.1)(norm(keras.layers.SeparableConv1D(64, 3, activation="silu")(x)))
    return x


def _lstm(x, unroll):
    return keras.layers.LSTM(64, return_sequences=True, unroll=unroll)(x)


def _gru(x, unroll):
    return keras.layers.Bidirectional(keras.layers.GRU(64, unroll=unroll))(x)


BLOCKS = {"transformer": (_transformer, 128), "norms": (_norms, 128), "lstm": (_lstm, 16), "gru": (_gru, 12)}


def activation_peaks(kind, batch=256):
    """A block's peak beyond `fixed_ram`, by `from_keras` and then by `from_function`."""
    block, steps = BLOCKS[kind]
    inputs = keras.Input((steps, 64))
    looped, unrolled = (keras.Model(inputs, block(keras.layers.Dense(64)(inputs), u)) for u in (False, True))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(unrolled(x, training=True) ** 2)
        return tape.gradient(loss, unrolled.trainable_variables)

    graphs = from_keras(looped, batch), from_function(step, tf.TensorSpec((batch, steps, 64)))
    return [graph.base_peak - graph.fixed_ram for graph in graphs]


def chunk_bytes(function, arguments):
    """The most that a call takes from the allocator, which hands out chunks of up to twice the request."""
    function(*arguments)
    tf.config.experimental.reset_memory_stats("CPU:0")
    start = tf.config.experimental.get_memory_info("CPU:0")["current"]
    function(*arguments)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - start


def requested_bytes(function, arguments):
    """The most that a call's tensors and scratch space come to, by the profiler's log of allocations."""
    function(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            function(*arguments)
        log = xplane_pb2.XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    live, peak = {}, 0
    for _, address, size in sorted(_allocations(log)):
        live[address] = size
        peak = max(peak, sum(live.values()))
    return peak


def _allocations(log):
    """Yields the time, the address and the bytes, which are 0 for a release."""
    for plane in log.planes:
        for line in plane.lines:
            for event in line.events:
                kind = plane.event_metadata[event.metadata_id].name
                if kind in ("MemoryAllocation", "MemoryDeallocation"):
                    stats = {
                        plane.stat_metadata[stat.metadata_id].name: stat.int64_value or stat.uint64_value
                        for stat in event.stats
                    }
                    size = stats["requested_bytes"] if kind == "MemoryAllocation" else 0
                    yield line.timestamp_ns * 1000 + event.offset_ps, stats["addr"], size
