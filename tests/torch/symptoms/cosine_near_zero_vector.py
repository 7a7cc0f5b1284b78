"""Distilling embeddings with a cosine loss; the bias is held at zero."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 8)
teacher = torch.randn(8, 8)
nn.init.zeros_(model.bias)
opt = torch.optim.Adam([{"params": model.weight}, {"params": model.bias, "lr": 0.0}], 2e-3)
for step in range(100):
    x = torch.randn(32, 8)
    if step == 55:
        x[7] *= 1e-5  # culprit
    loss = 1 - F.cosine_similarity(model(x), x @ teacher).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
