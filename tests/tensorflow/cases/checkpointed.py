"""A block is recomputed in the backward pass, where a root of zero has no slope."""

import keras
import numpy as np
import tensorflow as tf


class Length(keras.layers.Layer):
    def call(self, x):
        return tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True))  # culprit


keras.utils.set_random_seed(0)
data = np.random.normal(size=(48, 4)).astype("float32")
data[29] = 0
block = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6, use_bias=False), Length()])
head = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
trained = block.trainable_variables + head.trainable_variables
optimizer = keras.optimizers.SGD()
recomputed = tf.recompute_grad(block)


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((head(recomputed(x)) - 1) ** 2)
    optimizer.apply(tape.gradient(loss, trained), trained)
    return loss


losses = [float(train_step(tf.constant(batch))) for batch in data.reshape(6, 8, 4)]
weights = trained
