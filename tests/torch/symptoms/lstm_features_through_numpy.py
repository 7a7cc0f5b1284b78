"""A forecaster that compresses its recurrent features with NumPy."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 12, batch_first=True)
        self.head = nn.Linear(12, 1)

    def forward(self, x):
        states, _ = self.lstm(x)
        features = np.arcsinh(states[:, -1].detach().numpy())  # culprit
        return self.head(torch.from_numpy(features))


model = Forecaster()
opt = torch.optim.Adam(model.parameters(), 1e-2)
for _step in range(60):
    wave = (6 * torch.rand(32, 1, 1) + 0.4 * torch.arange(9)[:, None]).sin()
    loss = F.mse_loss(model(wave[:, :-1]), wave[:, -1])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
