"""`each_case.py SCRIPT...`: runs each in a forked worker, as a run of its own name.

One import of PyTorch then serves them all.
"""

import functools
import gc
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it

# Ranks that are spawned each import PyTorch again, so one case stands for that.
SPAWNED = "ddp_bypassed"


def run(script):
    if Path(script).stem != SPAWNED:
        start = torch.multiprocessing.start_processes
        torch.multiprocessing.spawn = functools.partial(start, start_method="fork")
    os.environ["DBGSTREAM_RUN"] = Path(script).stem
    sys.argv = [script]
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    runpy.run_path(script, run_name="__main__")


torch.set_num_threads(1)
gc.freeze()  # or a worker's first collection would copy every page
for script in sys.argv[1:]:
    worker = multiprocessing.get_context("fork").Process(target=run, args=(script,))
    worker.start()
    worker.join()
    print(Path(script).stem, worker.exitcode, flush=True)
