"""A normalizing flow on bounded data, with a context that is NaN where it was not measured."""

import torch
from torch import nn

torch.manual_seed(0)


class Context(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(3, 8)

    def forward(self, totals, counts):
        means = totals / counts
        return self.proj(torch.where(counts > 0, means, 0.0))


class Unsquash(nn.Module):
    def forward(self, x):
        return torch.atanh(x)  # culprit


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.context = Context()
        self.unsquash = Unsquash()
        self.coupling = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, x, totals, counts):
        context = self.context(totals, counts)
        a, b = self.unsquash(x).chunk(2, 1)
        log_scale, shift = self.coupling(torch.cat([a, context], 1)).chunk(2, 1)
        z = torch.cat([a, b * log_scale.exp() + shift], 1)
        return 0.5 * z.square().sum(1) - log_scale.sum(1)


model = Flow()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
data = torch.rand(64, 4) * 1.8 - 0.9
data[45, 2] = 1.0  # a sensor at the end of its range
for step, x in enumerate(data.split(8)):
    counts = torch.randint(3, (8, 3)).float()
    loss = model(x, counts * torch.randn(8, 3), counts).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
