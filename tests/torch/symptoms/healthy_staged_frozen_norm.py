"""A linear probe, then fine-tuning with frozen batch norm."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
backbone = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
)
model = nn.Sequential(backbone, nn.Linear(8, 3))
backbone.requires_grad_(False)
backbone[1].eval()
for rate in (2e-2, 3e-3):
    opt = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _step in range(50):
        x = torch.randn(16, 3, 6, 6) + torch.randn(16, 3, 1, 1)
        loss = F.cross_entropy(model(x), x.mean((2, 3)).argmax(1))
        opt.zero_grad()
        loss.backward()
        opt.step()
    backbone[0].requires_grad_(True)
print("last loss", loss.item())
