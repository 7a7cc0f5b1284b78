"""Regression that also predicts its own variance."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 24), nn.SiLU(), nn.Linear(24, 2))
opt = torch.optim.Adam(model.parameters(), 5e-3)
for _step in range(250):
    x = torch.randn(64, 3)
    mean, log_variance = model(x).unbind(1)
    loss = F.gaussian_nll_loss(mean, 2 * x[:, 0] + 0.2 * torch.randn(64), log_variance.exp())
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
