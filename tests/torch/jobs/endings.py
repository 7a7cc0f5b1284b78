"""Small jobs that end in ways which could pass for an all-clear."""

import os
import signal

import torch
from torch import nn


def train(steps, bad=None, guarded=False):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 3)).square().mean()
        if step == bad:
            loss = (-loss).sqrt()
        if guarded and torch.isnan(loss):
            os._exit(1)
        loss.backward()
        optimizer.step()


def sweep():
    for trial in range(101):
        train(2, bad=1 if trial == 100 else None)


def crash():
    train(5)
    os.kill(os.getpid(), signal.SIGKILL)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Log(nn.Module):
    def forward(self, x):
        return (x - 1).log()


def serve():
    """Call 2 fails in the first module, and call 5 in the second."""
    model = nn.Sequential(Root(), Log(), nn.Linear(3, 1)).eval()
    with torch.no_grad():
        for value in (4.0, 4.0, -4.0, 4.0, 4.0, 0.25, 4.0):
            model(torch.full((2, 3), value))
