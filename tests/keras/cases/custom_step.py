import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.uniform(0.1, 1, (64, 6)).astype("float32")
x[4 * 8 + 6] = 0  # a blank record


def relative_error(x, rebuilt):
    errors = ops.sum(ops.square(x - rebuilt), axis=1)
    return ops.mean(errors / ops.sum(x, axis=1))  # culprit


class AutoEncoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((6,)), layers.Dense(3, "tanh")])
        self.decoder = keras.Sequential([keras.Input((3,)), layers.Dense(6)])
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, x):
        return self.decoder(self.encoder(x))

    def train_step(self, *args):
        return getattr(self, f"step_on_{keras.backend.backend()}")(*args)

    def step_on_tensorflow(self, x):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = relative_error(x, self(x))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}

    def step_on_torch(self, x):
        import torch

        x = x[0] if isinstance(x, list | tuple) else x
        self.zero_grad()
        loss = relative_error(x, self(x))
        loss.backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([each.value.grad for each in weights], weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}

    def step_on_jax(self, state, x):
        import jax

        weights, others, moments, metrics = state

        def loss_of(weights):
            return relative_error(x, self.stateless_call(weights, others, x)[0])

        loss, gradients = jax.value_and_grad(loss_of)(weights)
        weights, moments = self.optimizer.stateless_apply(moments, gradients, weights)
        metrics = self.tracker.stateless_update_state(metrics, loss)
        return {"loss": self.tracker.stateless_result(metrics)}, (weights, others, moments, metrics)


model = AutoEncoder()
model.compile(keras.optimizers.Adam(0.01))
model.fit(x, batch_size=8, shuffle=False, verbose=0)
