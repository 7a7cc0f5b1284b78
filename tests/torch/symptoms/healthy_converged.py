"""Least squares, run long past convergence."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
truth = torch.randn(4, 2)
opt = torch.optim.SGD(model.parameters(), 0.2)
for _step in range(400):
    x = torch.randn(32, 4)
    loss = F.mse_loss(model(x), x @ truth + 1)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
