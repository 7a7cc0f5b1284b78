"""A VQ-VAE that decodes the nearest code."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class VQVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(12, 4)
        self.codes = nn.Embedding(16, 4)
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 12))

    def forward(self, x):
        nearest = torch.cdist(self.encoder(x), self.codes.weight).argmin(1)
        return self.decoder(self.codes(nearest))  # culprit


model = VQVAE()
opt = torch.optim.Adam(model.parameters(), 3e-3)
for _step in range(60):
    x = torch.randn(32, 12)
    loss = F.mse_loss(model(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
