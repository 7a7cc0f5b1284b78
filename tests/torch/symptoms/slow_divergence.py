"""Linear regression on unscaled inputs, with a step size just past the stable limit."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.linspace(-20, 20, 64)[:, None]
y = 0.7 * x + torch.randn(64, 1)
model = nn.Linear(1, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.009)  # culprit
for step in range(90):
    loss = nn.functional.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
