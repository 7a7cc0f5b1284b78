"""Blocks under reentrant checkpoints; the last pools the spread of a recording that is flat."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class StatsPool(nn.Module):
    def forward(self, h):
        variance = (h - h[:, :1]).var(1)
        spread = variance.sqrt()  # culprit
        return torch.cat([h.mean(1), spread], 1)


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(5, 8)
        self.blocks = nn.ModuleList(
            [
                nn.Sequential(nn.Linear(8, 8), nn.ReLU6(), nn.Linear(8, 8)),
                nn.Sequential(nn.Linear(8, 8), StatsPool()),
            ]
        )
        self.head = nn.Linear(16, 4)

    def forward(self, frames):
        h = self.stem(frames)
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=True)
        return self.head(h)


model = Speaker()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
recordings = torch.randn(48, 12, 5)
recordings[31] = -4.0  # muted: every frame is at the floor
for step, frames in enumerate(recordings.split(6)):
    loss = F.cross_entropy(model(frames), torch.randint(4, (6,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
