"""A small Keras training step, and its peak by the allocator's own count."""

import keras
import tensorflow as tf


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


def measured_bytes(function, arguments):
    """The most that a call allocates beyond what was there."""
    function(*arguments)
    tf.config.experimental.reset_memory_stats("CPU:0")
    start = tf.config.experimental.get_memory_info("CPU:0")["current"]
    function(*arguments)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - start
