"""Parameter groups are built by hand, and the head's group is never added."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential()
model.add_module("body", nn.Sequential(nn.Linear(6, 16), nn.Tanh()))
model.add_module("head", nn.Linear(16, 3))
body_group = {"params": model.body.parameters(), "lr": 1e-3}
head_group = {"params": model.head.parameters(), "lr": 5e-2}
opt = torch.optim.AdamW([body_group])  # culprit
start = model.head.weight.detach().clone()
for step in range(60):
    x = torch.randn(32, 6)
    loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
    model.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
print("head moved by", (model.head.weight - start).norm().item())
