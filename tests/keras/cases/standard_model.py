import keras
import numpy as np
from keras import ops

keras.utils.set_random_seed(0)
images = np.random.uniform(0, 255, (12, 32, 32, 3)).astype("float32")
images[2 * 4 + 1] = 0  # a black frame
labels = np.random.randint(0, 5, 12)


class Stretch(keras.layers.Layer):
    def call(self, x):
        return x / ops.max(x, axis=(1, 2, 3), keepdims=True)  # culprit


body = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=5)
model = keras.Sequential([keras.Input((32, 32, 3)), Stretch(name="stretch"), body])
model.compile("sgd", "sparse_categorical_crossentropy")
model.fit(images, labels, batch_size=4, shuffle=False, verbose=0)
