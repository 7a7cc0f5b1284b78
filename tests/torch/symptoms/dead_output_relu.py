"""A regressor ends in a ReLU; a few large updates push it below zero for every input."""

import torch
from torch import nn

torch.manual_seed(2)
model = nn.Sequential(
    nn.Linear(6, 32),
    nn.Sigmoid(),
    nn.Linear(32, 1),
    nn.ReLU(),  # culprit
)
nn.init.constant_(model[2].bias, 1.5)
opt = torch.optim.Adam(model.parameters(), lr=3e-2)
for step in range(60):
    x = torch.randn(32, 6)
    pred = model(x)
    loss = nn.functional.mse_loss(pred, 0.2 * x[:, :1].abs())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item(), "active", int((pred > 0).sum()))
