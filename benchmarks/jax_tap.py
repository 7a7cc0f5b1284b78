"""What JAX taps add to a compiled training step."""

import time

import jax
import jax.numpy as jnp
import optax

import dbgstream
from benchmarks.harness import interleave, ratio
from dbgstream.jax import tap
from dbgstream.testing import BackgroundListener

LAYERS, WIDTH, ROWS, STEPS, ROUNDS = 8, 256, 448, 20, 15


def training(observe, end_step=lambda: None):
    rule = optax.adam(1e-4)

    def loss(weights, x):
        for number, weight in enumerate(weights):
            x = observe(f"layer.{number}", jnp.tanh(x @ weight))
        return jnp.square(x).mean()

    @jax.jit
    def step(weights, moments, x):
        updates, moments = rule.update(jax.grad(loss)(weights, x), moments)
        return optax.apply_updates(weights, updates), moments

    weights = list(jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, WIDTH)) / WIDTH**0.5)
    x = jax.random.normal(jax.random.key(1), (ROWS, WIDTH))

    def measure():
        state, start = (weights, rule.init(weights)), time.perf_counter()
        for _ in range(STEPS):
            state = step(*state, x)
            end_step()
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / STEPS

    return measure


def main():
    with (
        BackgroundListener(dbgstream.Rule("open.*")) as listener,
        dbgstream.connect_sync(listener.url) as dbg,
    ):
        dbg.ready()
        times = interleave(
            {
                "plain": training(lambda _, x: x),
                "closed": training(lambda name, x: tap(name, x, dbg), dbg.step),
                "stats": training(lambda name, x: tap(f"open.{name}", x, dbg), dbg.step),
                "callback": training(lambda _, x: (jax.debug.callback(len, x), x)[1]),
            },
            ROUNDS,
        )
    detail = f"{2 * LAYERS} taps, plain step {min(times['plain']) * 1e3:.1f} ms"
    ratio("JAX step, gates closed", times["closed"], times["plain"], at_most=1.05, detail=detail)
    ratio("JAX step, statistics of every tap", times["stats"], times["plain"])
    ratio("JAX step, empty jax.debug.callback, forward only", times["callback"], times["plain"])


if __name__ == "__main__":
    main()
