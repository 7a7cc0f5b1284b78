"""A state-space layer stores the log of its decay rates, and was given them with their sign."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Decay(nn.Module):
    def __init__(self, width):
        super().__init__()
        rates = -torch.arange(1.0, width + 1)
        self.log_rate = nn.Parameter(torch.log(rates))  # culprit

    def forward(self, x):
        keep = torch.exp(-0.1 * self.log_rate.exp())
        state = torch.zeros_like(x[:, 0])
        for frame in x.unbind(1):
            state = keep * state + frame
        return state


model = nn.Sequential()
model.add_module("embed", nn.Embedding(20, 8))
model.add_module("scan", Decay(8))
model.add_module("head", nn.Linear(8, 20))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(4):
    tokens = torch.randint(20, (4, 6))
    loss = F.cross_entropy(model(tokens), tokens[:, 0])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
