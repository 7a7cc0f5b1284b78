"""The step writes state that is in none of the model's lists of variables."""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.uniform(1, 2, (40, 3, 2)).astype("float32")
y = x.sum((1, 2))
x[3 * 8 + 4, 1, 1] = -9


class Jitter(layers.Layer):
    def call(self, x):
        if keras.backend.backend() != "jax":  # which has no global generator in a step
            x += keras.random.uniform(ops.shape(x))
        return ops.sqrt(x)  # culprit


inputs = keras.Input(batch_shape=(8, 3, 2))
hidden = layers.GRU(3, stateful=True)(Jitter(name="jitter")(inputs))
model = keras.Model(inputs, layers.Dense(1)(hidden))
model.compile("adam", "mse")
model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
