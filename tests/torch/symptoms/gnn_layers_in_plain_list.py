"""A graph convolutional network."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(8, 8) for _ in range(2)]  # culprit
        self.head = nn.Linear(8, 3)

    def forward(self, x, adjacency):
        for layer in self.layers:
            x = F.elu(adjacency @ layer(x))
        return self.head(x)


adjacency = F.normalize((torch.rand(40, 40) < 0.05) + torch.eye(40), p=1)
x = torch.randn(40, 8)
labels = (adjacency @ x)[:, :3].argmax(1)
model = GCN()
opt = torch.optim.Adam(model.parameters(), 1e-2)
for _step in range(60):
    loss = F.cross_entropy(model(x, adjacency), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
