"""Locating beacons from ranges, in map coordinates."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Survey(nn.Module):
    def __init__(self, guess):
        super().__init__()
        self.position = nn.Embedding.from_pretrained(guess, freeze=False)

    def forward(self, beacon, station):
        return (self.position(beacon) - station).norm(dim=1)


origin = torch.tensor([5e6, 6e6])  # culprit
truth = origin + 100 * torch.randn(12, 2)
model = Survey(truth + 5 * torch.randn(12, 2))
opt = torch.optim.Adam(model.parameters(), 1e-2)
for _step in range(60):
    beacon = torch.arange(12).repeat(4)
    station = origin + 500 * torch.randn(48, 2)
    loss = F.mse_loss(model(beacon, station), (truth[beacon] - station).norm(dim=1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
