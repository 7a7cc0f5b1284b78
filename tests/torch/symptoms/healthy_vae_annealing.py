"""A variational autoencoder with cyclical KL annealing."""

import torch
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(8, 8), nn.Linear(4, 8)
basis = torch.randn(4, 8)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 2e-2)
for step in range(300):
    x = torch.randn(64, 4) @ basis
    mean, log_variance = encoder(x).chunk(2, 1)
    z = mean + (0.5 * log_variance).exp() * torch.randn_like(mean)
    kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean()
    loss = (decoder(z) - x).square().sum(1).mean() + (step % 100) / 100 * kl
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
