"""Segmentation with batch norm, validated after each epoch."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 1, 1)
)
opt = torch.optim.Adam(model.parameters(), 3e-3)


def evaluate(x):
    return F.binary_cross_entropy_with_logits(model(x), (x > 0.3).float())


model.train()  # culprit
for epoch in range(4):
    for x in torch.randn(20, 8, 1, 8, 8):
        loss = evaluate(x)
        opt.zero_grad()
        loss.backward()
        opt.step()
    model.eval()
    with torch.no_grad():
        print(epoch, evaluate(torch.randn(8, 1, 8, 8)).item())
print("last loss", loss.item())
