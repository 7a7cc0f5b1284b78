"""Self-supervised learning against a moving average of the encoder."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
online = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8))
target = copy.deepcopy(online)
predictor = nn.Linear(8, 8)
opt = torch.optim.SGD([*online.parameters(), *predictor.parameters()], 0.05, momentum=0.9)
for _step in range(100):
    first, second = torch.randn(32, 8) + 0.2 * torch.randn(2, 32, 8)
    loss = -F.cosine_similarity(predictor(online(first)), target(second).detach()).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        for average, weight in zip(target.parameters(), online.parameters(), strict=True):
            average.lerp_(weight, 0.01)
print("last loss", loss.item())
