"""Regression on sensor readings from a DataLoader."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(1920, 6)
y = x[:, :1] + 0.3 * torch.randn(1920, 1)
y[1125] = -9999  # culprit
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=16)
model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), 5e-3)
for features, target in loader:
    loss = F.mse_loss(model(features), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
