import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_float16")
x = np.random.normal(size=(160, 6)).astype("float32")
model = keras.Sequential(
    [keras.Input((6,)), layers.Dense(16, "relu"), layers.Dense(1, dtype="float32")]
)
model.compile("adam", "mse")
model.fit(x, 30 * x[:, :1], batch_size=8, verbose=0)
