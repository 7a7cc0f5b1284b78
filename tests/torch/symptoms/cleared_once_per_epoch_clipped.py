"""A bigram language model with accumulation and clipping."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 20))
opt = torch.optim.AdamW(model.parameters(), 3e-3)
for _epoch in range(3):
    opt.zero_grad()  # culprit
    for batch in range(50):
        tokens = torch.randint(20, (32,))
        loss = F.cross_entropy(model(tokens), (3 * tokens + 1) % 20) / 2
        loss.backward()
        if batch % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
print("last loss", loss.item())
