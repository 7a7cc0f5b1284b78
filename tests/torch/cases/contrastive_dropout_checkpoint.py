"""Two dropout views of each item, under a non-reentrant checkpoint; dropout can zero a view."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Projector(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 6)
        self.dropout = nn.Dropout(0.45)

    def forward(self, h):
        z = self.dropout(self.linear(h))
        length = z.norm(dim=1, keepdim=True)
        return z / length  # culprit


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Dropout(0.1))
        self.projector = Projector()

    def forward(self, x):
        return checkpoint(self.projector, self.body(x), use_reentrant=False)


model = Encoder()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(25):
    x = torch.randn(8, 10)
    first, second = model(x), model(x)
    loss = F.cross_entropy(first @ second.T / 0.1, torch.arange(8))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
