"""Keras: `fit` with the trap and vitals, against `fit` alone. Each backend has a process."""

import os
import subprocess
import sys
import time

import numpy as np

from .harness import interleave, ratio, two_publishers

# The target is for steps of 4 ms or more.
BATCHES = {"jax": 768, "tensorflow": 320, "torch": 320}
WIDTH, DEPTH, STEPS, ROUNDS = 256, 4, 90, 31
FIRST_EPOCHS = 3  # vitals sample often in a job's first 256 steps, and then by their cost


def main(backend):
    os.environ["KERAS_BACKEND"] = backend
    import keras

    from dbgstream.keras import Debugger

    random, batch = np.random.default_rng(0), BATCHES[backend]
    x = random.normal(size=(batch * STEPS, WIDTH)).astype("float32")
    y = random.integers(0, 10, len(x))

    class Clock(keras.callbacks.Callback):
        """Leaves out what `fit` does once, such as preparing the data."""

        def on_epoch_begin(self, epoch, logs=None):
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            self.seconds = time.perf_counter() - self.began

    starts = []

    def contender(*callbacks):
        hidden = [keras.layers.Dense(WIDTH, "relu") for _ in range(DEPTH)]
        model = keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(10)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(1e-4), loss)
        clock = Clock()

        def seconds_a_step(epochs=1):
            model.fit(x, y, batch, epochs, verbose=0, callbacks=[*callbacks, clock])
            return clock.seconds / STEPS

        began = time.perf_counter()
        seconds_a_step(FIRST_EPOCHS)
        starts.append(time.perf_counter() - began)
        return seconds_a_step

    with two_publishers() as (first, second):
        contenders = {
            "alone": contender(),
            "the trap with vitals": contender(Debugger(first)),
            "on_fault=skip": contender(Debugger(second, on_fault="skip")),
        }
        times = interleave(contenders, ROUNDS)
    alone = times.pop("alone")
    for (label, own), start in zip(times.items(), starts[1:], strict=True):
        ratio(
            f"Keras on {backend}, {label}",
            own,
            alone,
            at_most=None if "skip" in label else 1.10,
            detail=f"a step takes {np.median(alone) * 1e3:.1f} ms; "
            f"the first {FIRST_EPOCHS * STEPS} take {start:.1f} s, and {starts[0]:.1f} s alone",
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        for each in BATCHES:
            subprocess.run([sys.executable, "-m", __spec__.name, each], check=True)
