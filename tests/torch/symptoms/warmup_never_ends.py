"""Least squares on a polynomial basis, with a linear warm-up."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.linspace(-1, 1, 64)[:, None] ** torch.arange(1, 4)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(64, 1)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: (step + 1) / 10)  # culprit
for _step in range(150):
    loss = F.mse_loss(model(x), y + 0.05 * torch.randn(64, 1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
print("last loss", loss.item())
