"""Token tagging on an encoder that has parts for other tasks."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(500, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.pooler = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        self.next_sentence = nn.Linear(16, 2)
        self.tags = nn.Linear(16, 3)

    def forward(self, tokens):
        h = self.layer(self.embed(tokens))
        return self.tags(h), self.pooler(h[:, 0])


model = Encoder()
opt = torch.optim.AdamW(model.parameters(), 3e-3)
for _step in range(60):
    tokens = torch.randint(20, (8, 6))
    logits, _ = model(tokens)
    loss = F.cross_entropy(logits.mT, tokens % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
