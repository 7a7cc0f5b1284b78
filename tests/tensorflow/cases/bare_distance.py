"""Bare variables. The gradients come from a function, and the update is made outside it."""

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
pairs = rng.normal(size=(6, 2, 8, 4)).astype("float32")
pairs[3, 1, 5] = pairs[3, 0, 5]  # a duplicate
projection = tf.Variable(rng.normal(size=(4, 3)), dtype=tf.float32, name="projection")
optimizer = tf.keras.optimizers.SGD(0.01, momentum=0.9)


@tf.function
def gradients_of(a, b):
    with tf.GradientTape() as tape:
        distance = tf.norm(a @ projection - b @ projection, axis=1)  # culprit
        loss = tf.reduce_mean(distance)
    return loss, tape.gradient(loss, [projection])


losses = []
for a, b in pairs:
    loss, gradients = gradients_of(a, b)
    optimizer.apply(gradients, [projection])
    losses.append(float(loss))
weights = [projection, *optimizer.variables]
