"""Fine-tuning an encoder from a loader that was written for serving."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def load():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Embedding(20, 16), layer, nn.Linear(16, 4)).eval()  # culprit


model = load()
opt = torch.optim.AdamW(model.parameters(), 2e-3)
for _step in range(50):
    tokens = torch.randint(20, (8, 6))
    loss = F.cross_entropy(model(tokens).mT, tokens % 4)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
