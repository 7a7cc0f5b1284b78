"""What JAX taps add to a compiled training step."""

import time

import jax
import jax.numpy as jnp

import dbgstream
from benchmarks.harness import figure, interleave, ratio
from dbgstream.jax import tap
from dbgstream.testing import BackgroundListener

LAYERS, WIDTH, ROWS, STEPS = 8, 256, 512, 20


def training(dbg, observe):
    def loss(weights, x):
        for number, weight in enumerate(weights):
            x = observe(f"layer.{number}", jnp.tanh(x @ weight))
        return jnp.square(x).mean()

    gradient = jax.jit(jax.grad(loss))
    weights = list(jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, WIDTH)) / WIDTH**0.5)
    x = jax.random.normal(jax.random.key(1), (ROWS, WIDTH))

    def measure():
        start = time.perf_counter()
        for _ in range(STEPS):
            jax.block_until_ready(gradient(weights, x))
            dbg.step()
        return (time.perf_counter() - start) / STEPS

    return measure


def calls(dbg, taps):
    def loop(x):
        return jax.lax.fori_loop(0, taps, lambda _, x: tap("closed", x + 1, dbg), x)

    compiled = jax.jit(loop)

    def measure():
        start = time.perf_counter()
        compiled(0.0).block_until_ready()
        return (time.perf_counter() - start) / taps * 1e6

    return measure


def main():
    with (
        BackgroundListener(dbgstream.Rule("open.*")) as listener,
        dbgstream.connect_sync(listener.url) as dbg,
    ):
        dbg.ready()
        times = interleave(
            {
                "plain": training(dbg, lambda _, x: x),
                "closed": training(dbg, lambda name, x: tap(name, x, dbg)),
                "stats": training(dbg, lambda name, x: tap(f"open.{name}", x, dbg)),
                "callback": training(dbg, lambda _, x: (jax.debug.callback(len, x), x)[1]),
                "call": calls(dbg, 10_000),
            }
        )
    detail = f"{2 * LAYERS} taps, plain step {min(times['plain']) * 1e3:.1f} ms"
    ratio("JAX step, gates closed", times["closed"], times["plain"], detail=detail)
    ratio("JAX step, statistics of every tap", times["stats"], times["plain"])
    ratio("JAX step, empty jax.debug.callback, forward only", times["callback"], times["plain"])
    figure("JAX closed tap", times["call"], "µs")


if __name__ == "__main__":
    main()
