"""Tabular regression on features that nobody scaled."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, 1))
opt = torch.optim.Adam(model.parameters(), 1e-3)
for _step in range(60):
    z = torch.randn(32, 4)
    x = 5000 + 800 * z  # culprit
    loss = F.mse_loss(model(x), z[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
