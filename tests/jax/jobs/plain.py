"""Regression with no library. Batch 3 has a negative target, and batch 6 a row of zeros."""

import hashlib
import sys

import jax
import jax.numpy as jnp
import numpy as np

left_out = [int(each) for each in sys.argv[1:]]
random = np.random.default_rng(0)


def predict(params, x):
    for w in params[:-1]:
        x = jnp.tanh(x @ w)
    size = jnp.sqrt(jnp.sum(x * x, axis=1))  # backward
    return (x @ params[-1])[:, 0] + size


def loss_fn(params, x, y):
    wanted = jnp.log(y)  # forward
    return jnp.mean((predict(params, x) - wanted) ** 2)


@jax.jit
def update(params, momentum, x, y, lr):
    grads = jax.grad(loss_fn)(params, x, y)
    momentum = [0.9 * m + g for m, g in zip(momentum, grads, strict=True)]
    return [p - lr * m for p, m in zip(params, momentum, strict=True)], momentum


evaluate = jax.jit(loss_fn)
params = [jnp.asarray(random.normal(size=shape) / 4) for shape in ((6, 16), (16, 16), (16, 1))]
momentum = jax.tree.map(jnp.zeros_like, params)
for step in range(10):
    x, y = random.normal(size=(8, 6)), random.uniform(1, 2, 8)
    if step == 3:
        y[5] = -1
    if step == 6:
        x[2] = 0
    if step not in left_out:
        print("loss", step, float(evaluate(params, x, y)))
        params, momentum = update(params, momentum, x, y, 0.01)
        print("weights", hashlib.sha1(np.asarray(params[0])).hexdigest())
print("state", hashlib.sha1(b"".join(map(bytes, jax.device_get(params + momentum)))).hexdigest())
