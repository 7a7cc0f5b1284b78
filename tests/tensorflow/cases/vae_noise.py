"""The step takes its batch from an iterator, draws noise, and returns nothing."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
x = np.random.uniform(0.1, 1, (48, 4)).astype("float32")
x[29] = 3e4  # raw counts
encoder = keras.Sequential([keras.layers.Dense(4, kernel_initializer="ones")])
decoder = keras.Sequential([keras.layers.Dense(4)])
optimizer = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(1e-3, 1, 0.5))
batches = iter(tf.data.Dataset.from_tensor_slices(x).batch(8))
last_loss = tf.Variable(0.0, trainable=False)


@tf.function
def loss_and_gradients(x):
    with tf.GradientTape() as tape:
        mean, log_variance = tf.split(encoder(x), 2, axis=1)
        deviation = tf.exp(log_variance / 2)  # culprit
        z = mean + deviation * tf.random.normal(tf.shape(mean))
        loss = tf.reduce_mean(tf.square(decoder(z) - x))
    variables = encoder.trainable_variables + decoder.trainable_variables
    return loss, tape.gradient(loss, variables)


@tf.function
def train_step():
    loss, gradients = loss_and_gradients(next(batches))
    optimizer.apply(gradients, encoder.trainable_variables + decoder.trainable_variables)
    last_loss.assign(loss)


losses = []
for _ in range(6):
    train_step()
    losses.append(float(last_loss))
weights = [*encoder.weights, *decoder.weights]
