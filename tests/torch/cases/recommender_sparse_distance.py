"""Next-item metric learning with sparse embeddings; one user buys the same item twice."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class NextItem(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(200, 8, sparse=True)
        self.popularity = nn.Embedding(200, 1, sparse=True)

    def forward(self, last, candidate):
        gap = self.items(last) - self.items(candidate)
        distance = (gap * gap).sum(1) ** 0.5  # culprit
        return self.popularity(candidate)[:, 0] - distance


model = NextItem()
opt = torch.optim.SparseAdam(model.parameters(), lr=1e-2)
history = torch.randint(100, (96,))
bought = history + torch.randint(1, 10, (96,))
bought[52] = history[52]
for step, (last, item) in enumerate(zip(history.split(12), bought.split(12), strict=True)):
    other = torch.randint(110, 200, (12,))
    loss = -F.logsigmoid(model(last, item) - model(last, other)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
