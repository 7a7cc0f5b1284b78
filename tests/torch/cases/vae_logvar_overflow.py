"""A VAE on count data; one cell was sequenced far deeper than the rest."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 12))
        self.decoder = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 12))

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)
        std = torch.exp(0.5 * logvar)  # culprit
        z = mu + std * torch.randn_like(std)
        kl = 0.5 * (mu.square() + std.square() - logvar - 1).sum(1)
        return self.decoder(z), kl


model = VAE()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
counts = torch.randint(5, (80, 12)).float()
counts[38] *= 3000
for step, x in enumerate(counts.split(8)):
    recon, kl = model(x)
    loss = F.mse_loss(recon, x) + 0.1 * kl.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
