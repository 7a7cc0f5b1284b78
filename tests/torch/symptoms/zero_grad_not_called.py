"""A GRU that classifies sequences."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 12, batch_first=True)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.gru(x)[1][0])


model = Net()
opt = torch.optim.RMSprop(model.parameters(), 1e-3)
for _step in range(60):
    x = torch.randn(32, 5, 3)
    loss = F.cross_entropy(model(x), x.sum(1).argmax(1))
    opt.zero_grad  # noqa: B018  # culprit
    loss.backward()
    opt.step()
print("last loss", loss.item())
