"""Fitted Q-learning with a mistyped discount."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
GAMMA = 1.5  # culprit
model = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(), nn.Linear(16, 2))
opt = torch.optim.Adam(model.parameters(), 1e-2)
for _step in range(250):
    state, action = torch.randn(64, 4), torch.randint(2, (64, 1))
    with torch.no_grad():
        target = 1 + GAMMA * model(torch.randn(64, 4)).amax(1, keepdim=True)
    loss = F.mse_loss(model(state).gather(1, action), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
