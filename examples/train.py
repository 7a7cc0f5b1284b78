"""Predicts prices from amounts. One row of the data marks a missing amount with -1."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class LogScale(nn.Module):
    def forward(self, amounts):
        return torch.log(amounts)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--delay", type=float, default=0, help="seconds to wait after each step")
options = parser.parse_args()

torch.manual_seed(0)
amounts = torch.rand(800, 4) * 5 + 0.5
prices = amounts.log().sum(1, keepdim=True)
amounts[645, 2] = -1
loader = DataLoader(TensorDataset(amounts, prices), batch_size=16)

model = nn.Sequential()
model.add_module("scale", LogScale())
model.add_module("head", nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(options.epochs):
    for batch, target in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), target)
        loss.backward()
        optimizer.step()
        time.sleep(options.delay)
    print(f"epoch {epoch}: loss {loss.item():.4f}", flush=True)
