"""A sequence regressor with several things wrong at once."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Scores(nn.Module):
    sharpness = 0.25

    def forward(self, q, k):
        return self.sharpness * q @ k.mT


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.scores = Scores()

    def forward(self, h):
        q, k, v = self.qkv(h).chunk(3, -1)
        # A saturated softmax would make leaps of its own, at steps that differ between CPUs.
        return F.normalize(self.scores(q, k), dim=-1).softmax(-1) @ v


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.fixed = nn.Linear(16, 16).requires_grad_(False)
        self.mix = nn.Linear(16, 16)
        self.attn = Attention()
        self.up = nn.Linear(16, 16)
        self.act = nn.ReLU()
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        h = self.mix(self.fixed(self.stem(x)))
        h = h + self.attn(h)
        return self.head(h + self.act(self.up(h)))


model = Net()
opt = torch.optim.Adam([p for n, p in model.named_parameters() if not n.startswith("mix")], 1e-2)
for step in range(40):
    model.attn.scores.sharpness *= 1.4
    if step == 10:
        nn.init.constant_(model.up.bias, -50)
    x = torch.randn(8, 5, 8)
    y = x.sum(-1, keepdim=True) * (1000 if step == 25 else 1)
    loss = F.mse_loss(model(x), y)
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
print("last loss", loss.item())
