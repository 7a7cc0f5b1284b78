"""Missing readings and missing labels are NaN on purpose, and are masked before use."""

import torch
from torch import nn

torch.manual_seed(0)


class Impute(nn.Module):
    def forward(self, x):
        return torch.cat([x.nan_to_num(0.0), x.isnan().float()], 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.select = nn.Identity()
        self.impute = Impute()
        self.body = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x, target):
        pred = self.body(self.impute(self.select(x)))
        known = ~target.isnan()
        per_task = (pred.detach() - target).abs().nanmean(0)
        return {"loss": (pred[known] - target[known]).square().mean(), "per_task_error": per_task}


model = Net()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(60):
    x = torch.randn(8, 6)
    target = x[:, :3].masked_fill(torch.rand(8, 3) < torch.tensor([0.1, 0.3, 0.7]), float("nan"))
    loss = model(x.masked_fill(torch.rand(8, 6) < 0.1, float("nan")), target)["loss"]
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
