"""A mixture density network sums densities before the log; the script skips bad batches."""

import math

import torch
from torch import nn

torch.manual_seed(0)


class MDN(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 9))

    def forward(self, x):
        logits, mu, log_sigma = self.body(x).chunk(3, 1)
        return logits.softmax(1), mu, log_sigma.exp()


def mdn_loss(pi, mu, sigma, y):
    density = torch.exp(-0.5 * ((y - mu) / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
    likelihood = (pi * density).sum(1)
    return -likelihood.log().mean()  # culprit


model = MDN()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
inputs = torch.randn(100, 2)
targets = inputs[:, :1] + 0.1 * torch.randn(100, 1)
targets[46] = 80.0
for step, (x, y) in enumerate(zip(inputs.split(10), targets.split(10), strict=True)):
    loss = mdn_loss(*model(x), y)
    if not math.isfinite(loss.item()):
        print(step, "skipped")
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
