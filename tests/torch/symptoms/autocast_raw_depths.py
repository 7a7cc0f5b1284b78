"""A model of depth readings under float16 autocast."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), 1e-4)
for _step in range(50):
    depth = 45000 * torch.rand(128, 4)  # culprit
    with torch.autocast("cpu", dtype=torch.float16):
        predicted = model(depth)
    loss = F.mse_loss(predicted.float(), depth.std(1, keepdim=True) / 45000)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
