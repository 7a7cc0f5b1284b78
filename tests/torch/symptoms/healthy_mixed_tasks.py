"""A shared trunk for frequent classification and occasional regression."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 32), nn.GELU())
        self.heads = nn.ModuleDict({"label": nn.Linear(32, 3), "amount": nn.Linear(32, 1)})

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


model = Net()
opt = torch.optim.Adam(model.parameters(), 3e-3)
for step in range(200):
    x = torch.randn(32, 6)
    if step % 7 == 6:
        loss = F.mse_loss(model(x, "amount"), 7 * x[:, 4:5])
    else:
        loss = F.cross_entropy(model(x, "label"), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
