"""Taps in an ordinary loop with no asyncio: logistic regression that meets a NaN at step 40.

    dbgstream serve                              # first terminal
    python examples/plain_loop.py                # second
    dbgstream break features --when nan          # third

The data repeats every 50 steps, so the NaN comes back.
"""

import argparse
import time

import numpy as np

import dbgstream

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--delay", type=float, default=0.1, help="seconds between steps")
arguments = parser.parse_args()

rng = np.random.default_rng(0)
amounts = rng.lognormal(size=(50, 16, 4)).astype(np.float32)
labels = np.log(amounts) @ [2, -1, 0, 1] > 0
amounts[40, 5, 2] = -1  # how this data set marks a missing amount
weights = np.zeros(4, np.float32)

with dbgstream.connect_sync(run="regression") as dbg, np.errstate(invalid="ignore"):
    for step in range(arguments.steps):
        batch, wanted = dbg.tap("batch", amounts[step % 50]), labels[step % 50]
        features = dbg.tap("features", np.log(batch))
        logits = dbg.tap("logits", features @ weights)
        loss = dbg.tap("loss", np.logaddexp(0, np.where(wanted, -logits, logits)).mean())
        if np.isfinite(loss):
            weights -= 0.5 * features.T @ (1 / (1 + np.exp(-logits)) - wanted) / len(batch)
        dbg.tap("weights", weights)
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
        dbg.step()
        time.sleep(arguments.delay)
