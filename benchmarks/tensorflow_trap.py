"""What `dbgstream run` adds to a TensorFlow training step, beside TensorFlow's own check."""

import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

from benchmarks.harness import interleave, listener_process, ratio
from dbgstream._launch.settings import Settings
from dbgstream.tensorflow import _discover
from dbgstream.tensorflow._notes import hooks

LAYERS, WIDTH, ROWS = 6, 256, 384
# Past the first steps, which vitals sample more often than the later ones.
WARM_STEPS = 260


def training(kind, observer, steps):
    """`observer` is None for a job without dbgstream; the hooks then only pass calls on."""
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(WIDTH, "relu") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(10)])
    optimizer = keras.optimizers.Adam(1e-5)
    optimizer.build(model.trainable_variables)
    x = tf.constant(np.random.normal(size=(ROWS, WIDTH)), tf.float32)
    y = tf.constant(np.random.randint(0, 10, ROWS))

    def step(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    if kind != "eager":
        step = tf.function(step, jit_compile=kind == "XLA")

    def measure(count=steps):
        hooks.state.observer = observer
        start = time.perf_counter()
        for _ in range(count):
            float(step(x, y))
        hooks.state.observer = None
        return (time.perf_counter() - start) / count

    return measure


def checked(measure):
    def with_check():
        tf.debugging.enable_check_numerics()
        try:
            return measure()
        finally:
            tf.debugging.disable_check_numerics()

    return with_check


def skipping(measure, discovery):
    def with_skip():
        driver = discovery._job.judge.driver
        driver.configure("skip")
        try:
            return measure()
        finally:
            driver.configure("continue")

    return with_skip


def main():
    with tempfile.TemporaryDirectory() as home, listener_process(home) as url:
        hooks.install()
        discovery = _discover.Discovery(Settings((url,)))
        training("tf.function", discovery, 0)(WARM_STEPS)
        for kind, steps in (("tf.function", 20), ("XLA", 20), ("eager", 4)):
            contenders = {
                "plain": training(kind, None, steps),
                "run": training(kind, discovery, steps),
                "skip": skipping(training(kind, discovery, steps), discovery),
            }
            if kind != "XLA":  # which drops the checks
                contenders["check"] = checked(training(kind, None, steps))
            times = interleave(contenders, rounds=21)
            plain, title = times["plain"], f"TensorFlow {kind} step"
            detail = f"plain step {min(plain) * 1e3:.1f} ms"
            ratio(f"{title}, trap and vitals", times["run"], plain, at_most=1.1, detail=detail)
            ratio(f"{title}, --on-fault skip", times["skip"], plain)
            if "check" in times:
                ratio(f"{title}, enable_check_numerics", times["check"], plain)
        discovery._job.judge.driver.publisher.close()


if __name__ == "__main__":
    main()
