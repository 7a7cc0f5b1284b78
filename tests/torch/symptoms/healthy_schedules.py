"""A classifier under warm-up, cosine restarts and a final cool-down."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def factor(step):
    if step < 40:
        return step / 40
    if step < 160:
        return (1 + math.cos(math.pi * (step % 40) / 40)) / 2
    return max(0, (200 - step) / 40)


model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
opt = torch.optim.AdamW(model.parameters(), 2e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, factor)
for _step in range(230):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
print("last loss", loss.item())
