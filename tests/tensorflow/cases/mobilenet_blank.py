"""MobileNet on images that are scaled to their own range. One is blank."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
images = np.random.uniform(0, 255, (5, 8, 32, 32, 3)).astype("float32")
labels = np.random.randint(0, 4, (5, 8))
images[3, 5] = 0
model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=4)
optimizer = keras.optimizers.SGD(0.01)


@tf.function
def train_step(images, labels):
    images = images / tf.reduce_max(images, axis=(1, 2, 3), keepdims=True)  # culprit
    with tf.GradientTape() as tape:
        loss = keras.losses.sparse_categorical_crossentropy(labels, model(images, training=True))
        loss = tf.reduce_mean(loss)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


losses = [float(train_step(*batch)) for batch in zip(images, labels, strict=True)]
weights = model.weights
