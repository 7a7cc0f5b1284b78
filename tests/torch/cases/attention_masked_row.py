"""Windowed attention plus padding leaves some padded queries with no key at all."""

import torch
from torch import nn

torch.manual_seed(0)
T = 8
gap = torch.arange(T)[:, None] - torch.arange(T)
outside_window = (gap < 0) | (gap > 2)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.attn = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens, pad):
        h = self.embed(tokens)
        h, _ = self.attn(h, h, h, key_padding_mask=pad, attn_mask=outside_window)  # culprit
        return self.head(h[~pad])


model = Tagger()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    tokens = torch.randint(20, (4, T))
    lengths = torch.tensor([8, 3 if step == 5 else 7, 6, 8])
    pad = torch.arange(T) >= lengths[:, None]
    loss = nn.functional.cross_entropy(model(tokens, pad), tokens[~pad] % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
