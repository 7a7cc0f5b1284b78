"""Modules and momentum by hand. `where` drops an overflow, but its gradient does not."""

import numpy as np
import tensorflow as tf


class Dense(tf.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.w = tf.Variable(rng.uniform(0.1, 0.5, (inputs, outputs)), dtype=tf.float32)

    def __call__(self, x):
        return x @ self.w


class ELU(tf.Module):
    def __call__(self, x):
        if tf.size(x) == 0:  # AutoGraph has to convert this
            return x
        negative_side = tf.exp(x) - 1  # culprit
        return tf.where(x > 0, x, negative_side)


class Net(tf.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.act, self.head = Dense(4, 8), ELU(), Dense(8, 1)

    def __call__(self, x):
        return self.head(self.act(self.hidden(x)))


rng = np.random.default_rng(0)
data = rng.normal(size=(6, 8, 4)).astype("float32")
data[3, 5, 0] = 900
net = Net()
velocities = [tf.Variable(tf.zeros_like(each)) for each in net.trainable_variables]


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.abs(net(x) - 1))
    gradients = tape.gradient(loss, net.trainable_variables)
    for weight, velocity, gradient in zip(
        net.trainable_variables, velocities, gradients, strict=True
    ):
        velocity.assign(0.9 * velocity + gradient)
        weight.assign_sub(0.01 * velocity)
    return loss


losses = [float(train_step(tf.constant(batch))) for batch in data]
weights = [*net.trainable_variables, *velocities]
