import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(96, 6)).astype("float32")
y = np.random.randint(0, 3, 96)
x[6 * 8 + 2] *= 900


class MyELU(layers.Layer):
    def call(self, x):
        negative_side = ops.exp(x) - 1  # culprit
        return ops.where(x > 0, x, negative_side)


class Block(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense, self.activation = layers.Dense(16), MyELU(name="elu")

    def call(self, x):
        return self.activation(self.dense(x))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.block, self.dropout, self.head = (
            Block(name="block"),
            layers.Dropout(0.1),
            layers.Dense(3),
        )

    def call(self, x):
        return self.head(self.dropout(self.block(x)))


model = Net()
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss, steps_per_execution=5)
model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
