"""Causal and padding masks of -inf, and -inf on forbidden classes in the model's output."""

import torch
from torch import nn

torch.manual_seed(0)
NEG = float("-inf")


class Mask(nn.Module):
    def forward(self, scores, hidden):
        return scores.masked_fill(hidden, NEG)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(20, 8), nn.Linear(8, 24), nn.Linear(8, 20)
        self.mask = Mask()

    def forward(self, tokens, pad, forbidden):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        future = torch.ones(6, 6, dtype=torch.bool).triu(1)
        scores = self.mask(q @ k.transpose(1, 2), future | pad[:, None])
        return self.head(scores.softmax(-1) @ v).masked_fill(forbidden, NEG)


model = Net()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(60):
    tokens = torch.randint(2, 20, (8, 6))
    pad = torch.arange(6) >= torch.randint(2, 7, (8, 1))
    forbidden = torch.arange(20) < (2 if step >= 10 else 0)
    loss = nn.functional.cross_entropy(model(tokens, pad, forbidden)[~pad], tokens[~pad])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
