"""Two models train in turn, each in a function of its own. The second meets a negative count."""

import keras
import numpy as np
import tensorflow as tf


class LogCounts(keras.layers.Layer):
    def call(self, counts):
        return tf.math.log1p(counts)  # culprit


keras.utils.set_random_seed(0)
data = np.random.uniform(0, 9, (6, 8, 4)).astype("float32")
data[3, 5, 1] = -2
actor = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "tanh")])
critic = keras.Sequential([keras.Input((4,)), LogCounts(), keras.layers.Dense(1)])


def trainer(model):
    optimizer = keras.optimizers.Adam()

    @tf.function
    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return train_step


steps = trainer(actor), trainer(critic)
losses = [[float(step(tf.constant(batch))) for step in steps] for batch in data]
weights = [*actor.weights, *critic.weights]
