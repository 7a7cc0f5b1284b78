"""Attention scores are scaled only after the product, which overflows float16 under autocast."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT  # culprit
        return (scores / 4).softmax(-1) @ v


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Linear(4, 16)
        self.attention = Attention()
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        h = self.patches(x)
        return self.head(self.norm(h + self.attention(h)).mean(1))


model = Encoder()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
images = torch.randn(60, 9, 4)
images[43] *= 2000  # a 16-bit image that was not normalized
for step, x in enumerate(images.split(6)):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(x), torch.randint(3, (6,)))
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    print(step, loss.item(), scaler.get_scale())
