"""A mixture of experts with top-1 routing and a balancing loss."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 10)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(10)
        )

    def forward(self, x):
        shares = self.router(x).softmax(1)
        weight, choice = shares.max(1, keepdim=True)
        out = x.new_zeros(len(x), 1)
        for i, expert in enumerate(self.experts):
            rows = choice[:, 0] == i
            out[rows] = weight[rows] * expert(x[rows])
        return out, shares.mean(0).square().sum()


model = Mixture()
opt = torch.optim.Adam(model.parameters(), 5e-3)
for _step in range(70):
    x = torch.randn(6, 6)
    predicted, imbalance = model(x)
    loss = F.mse_loss(predicted, x[:, :1]) + 0.1 * imbalance
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
