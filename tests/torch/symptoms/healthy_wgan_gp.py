"""A Wasserstein GAN with a gradient penalty."""

import torch
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.SiLU(), nn.Linear(16, 1))
g_opt = torch.optim.Adam(generator.parameters(), 5e-3, betas=(0.0, 0.9))
d_opt = torch.optim.Adam(critic.parameters(), 5e-3, betas=(0.0, 0.9))
for step in range(150):
    real, fake = 1 + torch.randn(32, 2), generator(torch.randn(32, 4)).detach()
    between = real.lerp(fake, torch.rand(32, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    loss = critic(fake).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()
    d_opt.zero_grad()
    loss.backward()
    d_opt.step()
    if step % 5 == 4:
        loss = -critic(generator(torch.randn(32, 4))).mean()
        g_opt.zero_grad()
        loss.backward()
        g_opt.step()
print("last loss", loss.item())
