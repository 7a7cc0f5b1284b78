"""Two tapes and two optimizers in a step, and a gradient penalty under a third tape."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
data = np.random.normal(size=(6, 8, 4)).astype("float32")
generator = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4)])
critic = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
optimizers = keras.optimizers.SGD(), keras.optimizers.SGD()


@tf.function
def train_step(real):
    with tf.GradientTape() as generator_tape, tf.GradientTape() as critic_tape:
        fake = generator(tf.random.normal((8, 2)))
        with tf.GradientTape() as inner:
            inner.watch(fake)
            score = critic(fake)
        penalty = tf.reduce_mean(inner.gradient(score, fake) ** 2)
        generator_loss = -tf.reduce_mean(score)
        critic_loss = tf.reduce_mean(score - critic(real)) + penalty
    gradients = generator_tape.gradient(generator_loss, generator.trainable_variables)
    optimizers[0].apply(gradients, generator.trainable_variables)
    gradients = critic_tape.gradient(critic_loss, critic.trainable_variables)
    optimizers[1].apply(gradients, critic.trainable_variables)
    return generator_loss, critic_loss


losses = [list(map(float, train_step(tf.constant(batch)))) for batch in data]
weights = [*generator.weights, *critic.weights]
