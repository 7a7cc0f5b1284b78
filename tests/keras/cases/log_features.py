import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
prices = np.random.uniform(1, 9, (96, 6)).astype("float32")
prices[5 * 8 + 3, 2] = -4  # a refund
demand = prices.mean(1, keepdims=True)


class LogScale(layers.Layer):
    def call(self, x):
        return ops.log(x)  # culprit


model = keras.Sequential(
    [
        keras.Input((6,)),
        LogScale(name="scale"),
        layers.Dense(16, name="hidden"),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.Dense(1, name="head"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
model.fit(prices, demand, batch_size=8, shuffle=False, verbose=0)
