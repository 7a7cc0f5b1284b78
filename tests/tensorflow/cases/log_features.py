"""A custom layer takes the log of prices. One of them is a refund."""

import keras
import numpy as np
import tensorflow as tf


class LogPrices(keras.layers.Layer):
    def call(self, prices):
        return tf.math.log(prices)  # culprit


keras.utils.set_random_seed(0)
x = np.random.uniform(1, 9, (48, 4)).astype("float32")
y = np.random.randint(0, 3, 48)
x[29, 2] = -3
model = keras.Sequential(
    [
        LogPrices(),
        keras.layers.Dense(16),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(3),
    ]
)
optimizer = keras.optimizers.Adam()
loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
mean_loss = keras.metrics.Mean()


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_fn(y, model(x, training=True))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    mean_loss.update_state(loss)
    return loss


losses = [
    float(train_step(*batch)) for batch in tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
]
weights = [*model.weights, *optimizer.variables]
