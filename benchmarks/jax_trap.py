"""JAX: a Flax step that donates its state, with the trap and vitals and with JAX's own checks."""

import contextlib
import time

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.experimental import checkify

from dbgstream.jax import trap

from .harness import interleave, ratio, two_publishers

# The target is for steps of 4 ms or more.
BATCH, WIDTH, DEPTH, STEPS, ROUNDS = 896, 256, 4, 80, 31


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(DEPTH):
            x = nn.relu(nn.Dense(WIDTH)(x))
        return nn.Dense(10)(x)


def train_step(state, x, y):
    def loss_of(params):
        logits = state.apply_fn(params, x)
        return optax.softmax_cross_entropy(logits, y).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def contender(step, context=contextlib.nullcontext, flush=lambda: None):
    random, model = np.random.default_rng(0), Model()
    xs = list(jax.device_put(random.normal(size=(STEPS, BATCH, WIDTH)).astype("float32")))
    y = jax.nn.one_hot(random.integers(0, 10, BATCH), 10)
    params = model.init(jax.random.key(0), xs[0])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-4))

    def seconds_a_step():
        nonlocal state
        began = time.perf_counter()
        with context():
            for x in xs:
                state, loss = step(state, x, y)
        loss.block_until_ready()
        seconds = time.perf_counter() - began
        flush()
        return seconds / STEPS

    return seconds_a_step


def checkified():
    checked = jax.jit(checkify.checkify(train_step, checkify.float_checks), donate_argnums=0)

    def step(*arguments):
        error, results = checked(*arguments)
        error.throw()
        return results

    return step


def main():
    step = jax.jit(train_step, donate_argnums=0)
    with two_publishers() as (first, second):
        contenders = {
            "alone": contender(step),
            "the trap with vitals": contender(trap(step, first), flush=first.flush),
            "on_fault=skip": contender(trap(step, second, on_fault="skip"), flush=second.flush),
            "checkify": contender(checkified()),
            # It runs a failed step again, and so cannot work on one that donates.
            "jax_debug_nans": contender(jax.jit(train_step), lambda: jax.debug_nans(True)),
        }
        times = interleave(contenders, ROUNDS)
    alone = times.pop("alone")
    for label, own in times.items():
        ratio(
            f"Flax, {label}",
            own,
            alone,
            at_most=1.05 if "vitals" in label else None,
            detail=f"a step takes {np.median(alone) * 1e3:.1f} ms",
        )


if __name__ == "__main__":
    main()
