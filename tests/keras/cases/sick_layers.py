import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(320, 6)).astype("float32")
inputs = keras.Input((6,))
below = keras.initializers.Constant(-30)
dead = layers.Dense(8, "relu", bias_initializer=below, name="dead")(inputs)
alive = layers.Dense(8, "relu", name="alive")(inputs)
model = keras.Model(inputs, layers.Dense(1)(ops.concatenate([dead, alive], axis=1)))
model.compile("adam", "mse")
model.fit(x, x[:, :1], batch_size=8, verbose=0)
