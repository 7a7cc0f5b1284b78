"""Fine-tuning a small transformer that was loaded in bfloat16."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 20)
)
model.bfloat16()  # culprit
opt = torch.optim.AdamW(model.parameters(), 1e-6)
for _step in range(40):
    tokens = torch.randint(20, (8, 6))
    loss = F.cross_entropy(model(tokens).float().mT, (tokens + 1) % 20)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
