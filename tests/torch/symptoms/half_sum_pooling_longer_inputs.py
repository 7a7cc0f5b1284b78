"""A set model that sums in float16; the curriculum moves to long inputs."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SumPool(nn.Module):
    def forward(self, h):
        return h.half().sum(1)  # culprit


model = nn.Sequential()
model.add_module("pool", SumPool())
model.add_module("norm", nn.LayerNorm(4))
model.add_module("head", nn.Linear(4, 4))
opt = torch.optim.Adam(model.parameters(), 5e-3)
for step in range(100):
    length = 20 if step < 40 else 240
    level = 255 * torch.rand(16, 1, 4)
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(level + torch.randn(16, length, 4))
    loss = F.cross_entropy(logits.float(), level[:, 0].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
