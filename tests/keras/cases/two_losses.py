"""A GAN whose optimizers are built in its first step, which fails. Its step is not for JAX."""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(24, 4)).astype("float32")
x[5] = -1e4


def gradients_of(loss_of, weights):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = loss_of()
        return loss, tape.gradient(loss, weights)
    import torch

    loss = loss_of()
    return loss.detach(), torch.autograd.grad(loss, [each.value for each in weights])


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        judge = layers.Dense(1, "sigmoid", kernel_initializer="ones")
        self.critic = keras.Sequential([keras.Input((4,)), judge])
        self.seed = keras.random.SeedGenerator(3)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("d_loss", "g_loss")]
        self.optimizers = [keras.optimizers.Adam(), keras.optimizers.Adam()]
        self.built = True

    def train_step(self, real):
        noise = keras.random.normal((8, 2), seed=self.seed)

        def d_loss():
            fake = self.critic(self.generator(noise))
            return -ops.mean(ops.log(self.critic(real)) + ops.log(1 - fake))  # culprit

        def g_loss():
            return -ops.mean(ops.log(self.critic(self.generator(noise))))

        for at, (part, loss_of) in enumerate([(self.critic, d_loss), (self.generator, g_loss)]):
            loss, gradients = gradients_of(loss_of, part.trainable_weights)
            self.optimizers[at].apply(gradients, part.trainable_weights)
            self.trackers[at].update_state(loss)
        return {each.name: each.result() for each in self.trackers}


model = GAN()
model.compile(run_eagerly=True)
model.fit(x, batch_size=8, shuffle=False, verbose=0)
