"""A text classifier that unfreezes its embeddings after a warm-up."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.EmbeddingBag(40, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))
model[0].requires_grad_(False)
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
for step in range(120):
    if step == 30:
        model[0].requires_grad_(True)  # culprit
    tokens = torch.randint(40, (32, 5))
    loss = F.cross_entropy(model(tokens), ((tokens < 20).sum(1) > 2).long())
    model.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
