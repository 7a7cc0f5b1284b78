"""A hand-written ELU guards its exponential with torch.where."""

import torch
from torch import nn

torch.manual_seed(0)


class MyELU(nn.Module):
    def forward(self, x):
        negative_side = torch.exp(x) - 1  # culprit
        return torch.where(x > 0, x, negative_side)


model = nn.Sequential(nn.Linear(6, 16), MyELU(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(10):
    x = torch.randn(8, 6)
    y = x.sum(1, keepdim=True)
    if step == 5:
        x[3, 0] = 900.0  # one reading in the wrong unit
    loss = nn.functional.smooth_l1_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
