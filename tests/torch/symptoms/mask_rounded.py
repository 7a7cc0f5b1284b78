"""A convolutional classifier with a learned binary mask over its channels."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 12, 3)
        self.gate = nn.Linear(12, 12)
        self.head = nn.Linear(12, 2)

    def forward(self, x):
        h = F.gelu(self.conv(x)).mean(2)
        mask = self.gate(h).sigmoid().round()  # culprit
        return self.head(h * mask)


model = Net()
opt = torch.optim.Adam(model.parameters(), 5e-3)
for _step in range(60):
    x = torch.randn(32, 2, 10)
    loss = F.cross_entropy(model(x), x.mean(2).argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
