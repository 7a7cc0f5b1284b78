"""WGAN-GP with two optimizers; the critic is flat at one interpolated point."""

import torch
from torch import nn

torch.manual_seed(1)
gen = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))
critic = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 1))
opt_g = torch.optim.Adam(gen.parameters(), lr=1e-2, betas=(0.5, 0.9))
opt_c = torch.optim.Adam(critic.parameters(), lr=1e-2, betas=(0.5, 0.9))


def penalty(real, fake):
    mix = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mix).sum(), mix, create_graph=True)
    size = torch.sqrt(slope.square().sum(1))  # culprit
    return (size - 1).square().mean()


for step in range(60):
    real = torch.randn(16, 2) + 2
    fake = gen(torch.randn(16, 2))
    loss_c = critic(fake.detach()).mean() - critic(real).mean()
    loss_c = loss_c + 10 * penalty(real, fake.detach())
    opt_c.zero_grad()
    loss_c.backward()
    opt_c.step()
    loss_g = -critic(fake).mean()
    opt_g.zero_grad()
    loss_g.backward()
    opt_g.step()
    print(step, loss_c.item(), loss_g.item())
