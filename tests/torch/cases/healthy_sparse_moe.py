"""Top-1 routing: most experts get no rows in a step, and are called on empty tensors."""

import torch
from torch import nn

torch.manual_seed(0)


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 12)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(12)
        )

    def forward(self, x):
        weight, choice = self.router(x).softmax(1).max(1)
        out = x.new_zeros(len(x), 1)
        for i, expert in enumerate(self.experts):
            rows = (choice == i).nonzero()[:, 0]
            if len(rows) or i % 2:
                out = out.index_add(0, rows, weight[rows, None] * expert(x[rows]))
        return out


model = MoE()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(60):
    x = torch.randn(6, 6)
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
