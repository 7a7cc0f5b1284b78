"""What a job pays while nothing is watched, for statistics, and for the import."""

import os
import subprocess
import sys
import time
import timeit
from functools import partial
from statistics import median

import numpy as np

import dbgstream
from dbgstream._core.stats import summarize
from dbgstream.testing import BackgroundListener

from .harness import figure, interleave, ratio

CALLS = 200_000


class Empty:
    def tap(self, name, value):
        return value


def seconds_a_call(target, value):
    scope = {"target": target, "value": value}
    return timeit.timeit("target.tap('dense/out', value)", globals=scope, number=CALLS) / CALLS


def closed_taps():
    small, large = np.zeros(4, "f"), np.zeros(1 << 24, "f")
    rules = [dbgstream.Rule(f"other/{number}/*") for number in range(1000)]
    with (
        BackgroundListener([]) as idle,
        BackgroundListener(rules) as busy,
        dbgstream.connect_sync(idle.url) as plain,
        dbgstream.connect_sync(busy.url) as ruled,
    ):
        plain.ready()
        ruled.ready()
        cases = {"16 B": (plain, small), "64 MiB": (plain, large), "1,000 rules": (ruled, small)}
        cases["empty"] = Empty(), small
        times = interleave({k: partial(seconds_a_call, *case) for k, case in cases.items()}, 15)
    for label in list(cases)[:-1]:
        detail = f"{median(times[label]) * 1e9:.0f} ns"
        ratio(
            f"closed tap, {label} / empty call",
            times[label],
            times["empty"],
            at_most=3,
            detail=detail,
        )


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def statistics():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    for title, mean in (("mean 0", 0), ("mean 10,000", 1e4)):
        array = np.random.default_rng(0).normal(mean, 1, 1 << 22).astype("f")
        tensor = tf.constant(array)
        theirs = partial(tf.raw_ops.DebugNumericSummary, input=tensor, tensor_name="x:0")
        times = interleave(
            {"ours": partial(timed, summarize, array), "tf": partial(timed, theirs)}, 15
        )
        error = abs(summarize(array).std / array.std(dtype="d") - 1)
        detail = f"{median(times['ours']) * 1e3:.1f} ms, relative error of std {error:.0e}"
        title = f"statistics of 16 MiB, {title}: TensorFlow / ours"
        ratio(title, times["tf"], times["ours"], at_least=4, detail=detail)


def imports():
    codes = {
        "numpy": "import numpy",
        "import dbgstream": "import numpy, dbgstream",
        "and loading Publisher and Listener": "from dbgstream import Listener, Publisher",
    }
    # With compiled files, as an installed package has them.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    run = partial(subprocess.run, check=True, env=environment)
    times = interleave(
        {k: partial(timed, run, [sys.executable, "-c", c]) for k, c in codes.items()}
    )
    for label, target in zip(list(codes)[1:], (0.15, None), strict=True):
        extra = [a - b for a, b in zip(times[label], times["numpy"], strict=True)]
        figure(f"{label}, beyond numpy", extra, "s", at_most=target)


def main():
    closed_taps()
    imports()
    statistics()


if __name__ == "__main__":
    main()
