"""A denoiser weighted by signal-to-noise ratio, on a schedule whose first step has no noise."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
T = 100
alpha_bar = torch.cumprod(1 - torch.linspace(0, 0.1, T), 0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Embedding(T, 8)
        self.down = nn.Conv2d(1, 8, 3, padding=1)
        self.norm = nn.GroupNorm(2, 8)
        self.up = nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, x, t):
        h = self.down(x) + self.time(t)[:, :, None, None]
        return self.up(F.silu(self.norm(h)))


def diffusion_loss(model, images):
    t = torch.randint(T, (len(images),))
    a = alpha_bar[t].view(-1, 1, 1, 1)
    noisy = a.sqrt() * images + (1 - a).sqrt() * torch.randn_like(images)
    snr = a / (1 - a)  # culprit
    return (snr * (model(noisy, t) - images).square()).mean()


model = Denoiser()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(20):
    loss = diffusion_loss(model, torch.rand(6, 1, 8, 8))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
