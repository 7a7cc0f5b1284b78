"""A detection head with the usual prior on its class bias."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(4, 8, 3, padding=1),
    nn.ReLU(inplace=True),
    nn.Conv2d(8, 8, 3, padding=1),
    nn.ReLU(inplace=True),
    nn.Conv2d(8, 1, 1),
)
for layer in model.modules():
    if isinstance(layer, nn.Conv2d):
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.constant_(layer.bias, -math.log(99))  # culprit
opt = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for _step in range(60):
    x = torch.randn(8, 4, 6, 6)
    loss = F.binary_cross_entropy_with_logits(model(x), (x[:, :1] > 1.3).float())
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
