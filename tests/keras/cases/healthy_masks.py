"""Full of NaN and infinities that do no harm."""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(80, 6)).astype("float32")
y = np.random.randint(0, 3, 80)
x[np.random.rand(80, 6) < 0.2] = np.nan  # missing values


class Impute(layers.Layer):
    def call(self, x):
        x = ops.where(ops.isnan(x), 0.0, x)
        return ops.where(x > 1, ops.log(x), x)


class Forbid(layers.Layer):
    """The last class is never allowed."""

    def build(self, shape):
        mask = keras.initializers.Constant([0, 0, 0, -np.inf])
        self.mask = self.add_weight(shape=(4,), initializer=mask, trainable=False)

    def call(self, logits):
        return logits + self.mask


inputs = keras.Input((6,))
hidden = layers.Dense(16, "gelu", kernel_regularizer="l2")(Impute()(inputs))
hidden = layers.Dropout(0.2)(layers.BatchNormalization()(hidden))
model = keras.Model(inputs, layers.Softmax()(Forbid()(layers.Dense(4)(hidden))))
rate = keras.optimizers.schedules.CosineDecay(0.01, 30)
model.compile(
    keras.optimizers.AdamW(rate, clipnorm=1.0),
    "sparse_categorical_crossentropy",
    steps_per_execution=3,
)
model.fit(x, y, batch_size=8, epochs=3, validation_split=0.2, verbose=0)
keras.Model(inputs, model.layers[-2].output).predict(x, verbose=0)
