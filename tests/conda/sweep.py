"""Trains 104 models in a forked worker. With `--nan`, the 103rd meets one and leaves at once."""

import multiprocessing
import os
import sys

import torch


def sweep():
    models = [torch.nn.Linear(4, 1) for _ in range(104)]
    for number, model in enumerate(models):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batch = torch.ones(3, 4)
        if number == 102 and "--nan" in sys.argv:
            batch[1, 1] = torch.nan
        loss = model(batch).sum()
        if torch.isnan(loss):
            os._exit(1)
        loss.backward()
        optimizer.step()


worker = multiprocessing.get_context("fork").Process(target=sweep)
worker.start()
worker.join()
