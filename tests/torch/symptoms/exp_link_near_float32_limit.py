"""A growth model with an exponential link, fitted on a log scale."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Exp(nn.Module):
    def forward(self, x):
        return x.exp()


model = nn.Sequential()
model.add_module("trend", nn.Linear(1, 1))
model.add_module("rate", Exp())
nn.init.constant_(model.trend.weight, 0.0438)
nn.init.zeros_(model.trend.bias)
opt = torch.optim.Adam(model.parameters(), 1e-7)
for _step in range(50):
    year = torch.randint(1990, 2025, (64, 1)).float()  # culprit
    loss = F.l1_loss(model(year).log(), 0.04 * (year - 1990))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
