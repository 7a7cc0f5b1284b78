"""Every gradient is finite, and the square of one is not."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(24, 5)).astype("float32")
y = x[:, :1].copy()
x[2 * 8 + 3] = 1e25
model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, name="head")])
model.compile("adam", "mae")
model.fit(x, y, batch_size=8, shuffle=False, verbose=0)  # culprit
