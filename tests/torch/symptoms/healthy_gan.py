"""A GAN on a Gaussian blob."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
g_opt = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.999))
d_opt = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))
for _step in range(150):
    real, fake = 1 + 0.5 * torch.randn(32, 2), generator(torch.randn(32, 4))
    d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
    d_opt.zero_grad()
    d_loss.backward()
    d_opt.step()
    loss = F.softplus(-critic(fake)).mean()
    g_opt.zero_grad()
    loss.backward()
    g_opt.step()
print("last loss", loss.item())
