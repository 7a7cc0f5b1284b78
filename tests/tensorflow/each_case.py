"""`each_case.py NAME-MODE...`: runs cases/NAME.py in a forked worker, as a run of that name.

One import of TensorFlow then serves them all. MODE is `eager`, `graph` or `xla`. Each worker
leaves NAME-MODE.npz with the script's `weights`, and with its `losses`, a column a model.
"""

import functools
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import keras  # noqa: F401
import numpy as np
import tensorflow as tf


def run(case):
    name, mode = case.split("-")
    os.environ["DBGSTREAM_RUN"] = case
    tf.config.run_functions_eagerly(mode == "eager")
    if mode == "xla":
        tf.function = functools.partial(tf.function, jit_compile=True)
    left = runpy.run_path(Path(__file__).parent / "cases" / f"{name}.py", run_name="__main__")
    np.savez(case, *[each.numpy() for each in left["weights"]], losses=left["losses"])


for case in sys.argv[1:]:
    worker = multiprocessing.get_context("fork").Process(target=run, args=(case,))
    worker.start()
    worker.join()
    print(case, worker.exitcode, flush=True)
