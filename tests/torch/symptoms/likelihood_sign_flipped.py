"""A classifier with a loss written by hand."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(), nn.Linear(16, 4))
opt = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
for _step in range(150):
    x = torch.randn(64, 8)
    loss = model(x).log_softmax(1).gather(1, x[:, :4].argmax(1, keepdim=True)).mean()  # culprit
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
