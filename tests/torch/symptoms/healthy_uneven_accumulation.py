"""A language model that updates once it has seen enough tokens."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(30, 16), nn.LayerNorm(16), nn.Linear(16, 30))
opt = torch.optim.AdamW(model.parameters(), 3e-3)
seen = 0
for length in torch.randint(4, 100, (250,)).tolist():
    tokens = torch.randint(30, (length,))
    loss = F.cross_entropy(
        model(tokens), (tokens + torch.randint(3, (length,))) % 30, reduction="sum"
    )
    (loss / 128).backward()
    seen += length
    if seen >= 128:
        opt.step()
        opt.zero_grad(set_to_none=False)
        seen = 0
print("last loss", loss.item())
