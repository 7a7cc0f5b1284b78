"""A time-first LSTM with truncated backpropagation; one station writes -999 for no reading."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Compress(nn.Module):
    def forward(self, rain):
        return torch.log1p(rain)  # culprit


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.compress = Compress()
        self.lstm = nn.LSTM(3, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, rain, state):
        out, state = self.lstm(self.compress(rain), state)
        return self.head(out), state


model = Forecaster()
opt = torch.optim.RMSprop(model.parameters(), lr=1e-3)
rain = torch.rand(80, 4, 3) * 20  # time, station, gauge
level = torch.rand(80, 4, 1)
rain[57, 2, 1] = -999
state = None
for step, (x, y) in enumerate(zip(rain.split(10), level.split(10), strict=True)):
    pred, state = model(x, state)
    state = tuple(s.detach() for s in state)
    loss = F.mse_loss(pred, y)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    print(step, loss.item())
