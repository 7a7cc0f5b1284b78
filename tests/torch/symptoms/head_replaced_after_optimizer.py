"""Transfer learning: a new classifier goes on a convolutional backbone."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(8, 100),
)
opt = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
model[5] = nn.Linear(8, 3)  # culprit
for _step in range(60):
    x = torch.randn(16, 3, 6, 6)
    loss = F.cross_entropy(model(x), x.mean((2, 3)).argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
