import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(30, 4)).astype("float32")
x[3 * 8 + 4] = 0


def unit_length(x):
    return x / ops.sqrt(ops.sum(x * x, axis=1, keepdims=True))  # culprit


inputs = keras.Input((4,))
embedding = layers.Dense(5, use_bias=False)(inputs)
model = keras.Model(inputs, layers.Lambda(unit_length, (5,), name="normalize")(embedding))
model.predict(x, batch_size=8, verbose=0)
