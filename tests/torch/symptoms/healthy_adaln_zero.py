"""A diffusion network with adaLN-zero blocks."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation = nn.Linear(8, 48)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, h, condition):
        shift, scale, gate = self.modulation(condition).chunk(3, 1)
        return h + gate * self.mlp(F.layer_norm(h, (16,)) * (1 + scale) + shift)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.time, self.out = nn.Linear(4, 16), nn.Linear(1, 8), nn.Linear(16, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        for layer in [self.out, *(block.modulation for block in self.blocks)]:
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x, t):
        h = self.stem(x)
        for block in self.blocks:
            h = block(h, F.silu(self.time(t)))
        return self.out(h)


model = Denoiser()
opt = torch.optim.AdamW(model.parameters(), 2e-3)
for _step in range(100):
    x, noise, t = torch.randn(32, 4).sign(), torch.randn(32, 4), torch.rand(32, 1)
    loss = F.mse_loss(model(x.lerp(noise, t), t), noise - x)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
