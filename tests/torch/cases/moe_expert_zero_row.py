"""Each expert sees only its own rows, and its RMS norm has no epsilon; one row is padding."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True))  # culprit
        return self.weight * x * scale


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 4)
        self.experts = nn.ModuleList(nn.Sequential(RMSNorm(6), nn.Linear(6, 2)) for _ in range(4))

    def forward(self, x):
        weight, choice = self.router(x).softmax(1).max(1)
        out = x.new_zeros(len(x), 2)
        for i in choice.unique().tolist():
            rows = choice == i
            out[rows] = weight[rows, None] * self.experts[i](x[rows])
        return out


model = MoE()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
data = torch.randn(128, 6)
data[77] = 0
for step, x in enumerate(data.split(16)):
    loss = F.mse_loss(model(x), x[:, :2])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
