"""An eager tape around a compiled model, with gradients summed over two batches."""

import keras
import numpy as np
import tensorflow as tf


class Root(keras.layers.Layer):
    def call(self, x):
        return tf.sqrt(tf.abs(x))  # culprit


keras.utils.set_random_seed(0)
data = np.random.normal(size=(8, 8, 4)).astype("float32")
data[3, 5] = 0  # padding
model = keras.Sequential([keras.layers.Dense(4, use_bias=False), Root(), keras.layers.Dense(1)])
model.build((None, 4))
forward = tf.function(model)
optimizer = keras.optimizers.Adam()

losses, total = [], None
for index, batch in enumerate(data):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(forward(batch) ** 2)
    gradients = tape.gradient(loss, model.trainable_variables)
    total = gradients if total is None else [a + b for a, b in zip(total, gradients, strict=True)]
    if index % 3 == 1:
        optimizer.apply(total, model.trainable_variables)
        total = None
    losses.append(float(loss))
weights = model.weights
