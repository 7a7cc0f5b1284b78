"""An ordinary script, whose fourth batch makes the log of a negative number.

With `--wait` it trains on sound batches until a file named `fail` appears.
"""

import itertools
import os
import sys
import time

import torch
from torch import nn


class Log(nn.Module):
    def forward(self, x):
        return x.log()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = Log()
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.scale(x))


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train(batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


for step in itertools.count():
    train(torch.rand(8, 4) + 1)
    if step == 2:
        print("training", flush=True)
    if step >= 2 and ("--wait" not in sys.argv or os.path.exists("fail")):
        break
    time.sleep(0.02)
train(-torch.ones(8, 4))
if model.head.weight.isfinite().all():
    print("the weights are finite")
print("done", flush=True)
