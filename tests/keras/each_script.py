"""`each_script.py SCRIPT...`: runs each in a forked worker, as a run of its own name.

One import of Keras then serves them all. Each leaves the weights of its `model` in NAME.npz.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import keras  # noqa: F401
import numpy as np
import tensorflow  # noqa: F401 (the first `fit` would import it, on any backend)


def run(script):
    os.environ["DBGSTREAM_RUN"] = name = Path(script).stem
    sys.stdout = sys.stderr
    np.savez(name, *runpy.run_path(script, run_name="__main__")["model"].get_weights())


for script in sys.argv[1:]:
    worker = multiprocessing.get_context("fork").Process(target=run, args=(script,))
    worker.start()
    worker.join()
    print(Path(script).stem, worker.exitcode, flush=True)
