import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 4)).astype("float32")
y = np.random.uniform(1, 2, (64, 1)).astype("float32")
y[40 + 2 * 8 + 1] = -1


class RootError(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return ops.square(ops.sqrt(y_true) - y_pred)  # culprit


model = keras.Sequential([layers.Dense(1)])
model.compile("sgd", RootError())
model.fit(x[:40], y[:40], batch_size=8, validation_data=(x[40:], y[40:]), verbose=0)
