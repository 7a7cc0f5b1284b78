"""No tape and no optimizer. The module's `__call__` is a `tf.function`, and the batch a dict."""

import numpy as np
import tensorflow as tf


class Rate(tf.Module):
    def __init__(self):
        super().__init__(name="rate")
        self.w = tf.Variable(tf.ones((4, 1)), name="w")

    @tf.function
    def __call__(self, clicks, views):
        return (clicks / views) @ self.w  # culprit


rng = np.random.default_rng(0)
clicks, views = rng.uniform(1, 2, (2, 6, 8, 4)).astype("float32")
clicks[3, 5] = views[3, 5] = 0
rate = Rate()


@tf.function
def train_step(batch):
    loss = tf.reduce_mean(rate(batch["clicks"], batch["views"]) ** 2)
    (gradient,) = tf.gradients(loss, rate.w)
    rate.w.assign_sub(0.01 * gradient)
    return loss


losses = [float(train_step({"clicks": c, "views": v})) for c, v in zip(clicks, views, strict=True)]
weights = [rate.w]
