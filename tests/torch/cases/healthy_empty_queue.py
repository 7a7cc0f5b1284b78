"""A queue of negatives starts as torch.empty, which deterministic mode fills with NaN."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8))
        self.register_buffer("queue", torch.empty(200, 8))
        self.filled = 0

    def forward(self, first, second):
        query = F.normalize(self.encoder(first))
        with torch.no_grad():
            key = F.normalize(self.encoder(second))
        logits = torch.empty(len(query), 1 + self.filled)
        logits[:, 0] = (query * key).sum(1)
        logits[:, 1:] = query @ self.queue[: self.filled].clone().T
        self.queue[self.filled : self.filled + len(key)] = key
        self.filled += len(key)
        return logits / 0.2


model = Contrast()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(20):
    x = torch.randn(8, 6)
    loss = F.cross_entropy(model(x, x + 0.1 * torch.randn(8, 6)), torch.zeros(8, dtype=torch.long))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
