"""A binary classifier on an easy problem."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
opt = torch.optim.Adam(model.parameters(), 1e-2)
for _step in range(250):
    y = torch.randint(2, (32, 1)).float()
    loss = F.binary_cross_entropy(model(4 * y - 2 + 0.6 * torch.randn(32, 4)), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
