import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(16, 4)).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="head")])
model.compile(keras.optimizers.SGD(0.01), "mse")
schedule = keras.callbacks.LearningRateScheduler(lambda epoch: [0.01, 3e38][epoch])
model.fit(x, 100 * x[:, :1], batch_size=8, epochs=2, callbacks=[schedule], verbose=0)  # culprit
