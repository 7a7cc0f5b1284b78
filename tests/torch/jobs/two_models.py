"""Two models and two optimizers, in shapes that make them hard to find."""

import os
import sys

assert "torch" not in sys.modules and "numpy" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "1"

import torch  # noqa: E402
from torch import nn  # noqa: E402


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(4, 2), nn.Linear(2, 4)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)

    def forward(self, x):
        return self.score(x)


coder, critic = Coder(), torch.compile(Critic(), backend="eager")
optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (coder, critic)]
for _ in range(3):
    for optimizer in optimizers:
        score = critic(coder.decode(coder.encode(torch.ones(4))))
        nn.MSELoss()(score, torch.zeros(1)).backward()
        optimizer.step()
