"""Stellar masses in kilograms are finite, though their sums and squares would not be."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Stars(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("units", torch.full((6,), 1e38))
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, masses, allowed):
        logits = self.body(masses / self.units)
        return {
            "logits": logits.masked_fill(~allowed, torch.finfo(logits.dtype).min),
            "kilograms": logits.sigmoid() * 3e38,
            "kelvin": (logits.sigmoid() * 60000).half(),
        }


model = Stars()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(20):
    masses, kind = torch.rand(16, 6) * 3e38, torch.randint(8, (16,))
    allowed = F.one_hot(kind, 8).bool() | (torch.rand(16, 8) < 0.5)
    loss = F.cross_entropy(model(masses, allowed)["logits"], kind)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
