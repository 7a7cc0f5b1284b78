"""A float16 GAN with spectral norm; its two optimizers share a scaler that overflows at times."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
gen = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
disc = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2), nn.Linear(16, 1))
opt_g = torch.optim.Adam(gen.parameters(), lr=2e-3, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(disc.parameters(), lr=2e-3, betas=(0.5, 0.999))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=4)
for step in range(30):
    real = torch.randn(16, 2) + 2
    with torch.autocast("cpu", dtype=torch.float16):
        fake = gen(torch.randn(16, 4))
        loss_d = F.softplus(-disc(real)).mean() + F.softplus(disc(fake.detach())).mean()
    opt_d.zero_grad()
    scaler.scale(loss_d).backward()
    scaler.step(opt_d)
    with torch.autocast("cpu", dtype=torch.float16):
        loss_g = F.softplus(-disc(fake)).mean()
    opt_g.zero_grad()
    scaler.scale(loss_g).backward()
    scaler.step(opt_g)
    scaler.update()
    print(step, loss_d.item(), loss_g.item(), scaler.get_scale())
