"""House prices are put on a log scale before training, and one house was given away."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(80, 6)
prices = torch.rand(80, 1) * 9 + 1
prices[17] = 0
labels = prices.log()  # culprit
shuffling = torch.Generator().manual_seed(3)
loader = DataLoader(TensorDataset(features, labels), 8, shuffle=True, generator=shuffling)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=1e-2)
for step, (x, y) in enumerate(loader):
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
