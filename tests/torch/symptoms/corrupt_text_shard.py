"""A language model reads one batch from a shard with another tokenizer."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 24), nn.LayerNorm(24), nn.Linear(24, 64))
opt = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(190):
    text = (torch.randint(64, (16, 1)) + torch.arange(33)) % 64
    text = torch.where(torch.rand(16, 33) < 0.02, torch.randint(64, (16, 33)), text)
    if step == 150:
        text = torch.randint(64, (16, 33))  # culprit
    loss = F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
