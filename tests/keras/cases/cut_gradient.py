import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(320, 6)).astype("float32")


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.cut, self.head = layers.Dense(4, name="cut"), layers.Dense(1)
        self.spare = layers.Dense(2, name="spare")

    def call(self, x):
        spare = self.spare(x)  # a head that this task has no use for
        if keras.backend.backend() == "jax":
            import jax

            jax.debug.callback(len, spare)
        return self.head(ops.stop_gradient(self.cut(x)))


model = Net()
model.compile("adam", "mse")
model.fit(x, x[:, :1], batch_size=8, verbose=0)
