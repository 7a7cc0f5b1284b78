"""-inf masks, a weight that holds -inf, missing inputs, a discarded NaN and a NaN metric."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
data = np.random.normal(size=(6, 8, 4)).astype("float32")
data[:, 2, 1] = np.nan
dense = keras.layers.Dense(4)
transitions = tf.Variable([0, 0, 0, -np.inf], name="transitions")
optimizer = keras.optimizers.SGD(0.1)
precision = tf.Variable(0.0, trainable=False)


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        x = tf.where(tf.math.is_nan(x), 0.0, x)
        x = tf.where(x > 0, tf.math.log(x), x)
        logits = tf.where([True, True, False, True], dense(x), -np.inf) + transitions
        loss = -tf.reduce_mean(tf.math.log(tf.nn.softmax(logits)[:, 0]))
    variables = [*dense.trainable_variables, transitions]
    optimizer.apply(tape.gradient(loss, variables), variables)
    precision.assign(loss * 0 / 0)
    return loss


losses = [float(train_step(tf.constant(batch))) for batch in data]
weights = [*dense.weights, transitions]
