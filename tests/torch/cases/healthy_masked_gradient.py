"""The root's gradient is infinite at 0, but the ReLU and the clamp before it let none through."""

import torch
from torch import nn

torch.manual_seed(0)


class RootPool(nn.Module):
    def forward(self, h):
        return h.sqrt().mean(1)


model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), RootPool(), nn.Linear(16, 2))
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
for step in range(20):
    x = torch.randn(8, 5, 4)
    excess = (model(x) - x[:, 0, :2]).square().sum(1) - 1
    loss = excess.clamp(min=0).sqrt().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
