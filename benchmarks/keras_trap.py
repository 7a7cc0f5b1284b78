"""Keras: `fit` with the trap and vitals, against `fit` alone. Each backend has a process."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import dbgstream

from .harness import interleave, listener_process, ratio

BACKENDS = ["jax", "tensorflow", "torch"]
BATCH, WIDTH, DEPTH, STEPS, ROUNDS = 256, 256, 4, 80, 7


def main(backend):
    os.environ["KERAS_BACKEND"] = backend
    import keras

    from dbgstream.keras import Debugger

    random = np.random.default_rng(0)
    x = random.normal(size=(BATCH * STEPS, WIDTH)).astype("float32")
    y = random.integers(0, 10, len(x))

    class Clock(keras.callbacks.Callback):
        """Leaves out what `fit` does once, such as preparing the data."""

        def on_epoch_begin(self, epoch, logs=None):
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            self.seconds = time.perf_counter() - self.began

    def contender(*callbacks):
        hidden = [keras.layers.Dense(WIDTH, "relu") for _ in range(DEPTH)]
        model = keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(10)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(1e-4), loss)
        clock = Clock()

        def seconds_a_step():
            model.fit(x, y, batch_size=BATCH, verbose=0, callbacks=[*callbacks, clock])
            return clock.seconds / STEPS

        return seconds_a_step

    with (
        tempfile.TemporaryDirectory() as home,
        listener_process(home) as url,
        dbgstream.connect_sync(url) as first,
        dbgstream.connect_sync(url) as second,
    ):
        contenders = {
            "alone": contender(),
            "the trap with vitals": contender(Debugger(first)),
            "on_fault=skip": contender(Debugger(second, on_fault="skip")),
        }
        times = interleave(contenders, ROUNDS)
    alone = times.pop("alone")
    for label, own in times.items():
        ratio(
            f"Keras on {backend}, {label}",
            own,
            alone,
            at_most=None if "skip" in label else 1.10,
            detail=f"a step takes {np.median(alone) * 1e3:.1f} ms",
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        for each in BACKENDS:
            subprocess.run([sys.executable, "-m", __spec__.name, each], check=True)
