"""A sparse autoencoder with an L1 penalty."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features = F.normalize(torch.randn(48, 24))
encoder, decoder = nn.Sequential(nn.Linear(24, 48), nn.ReLU()), nn.Linear(48, 24)
with torch.no_grad():
    decoder.weight.copy_(encoder[0].weight.T)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 5e-3)
for _step in range(300):
    x = 3 * (torch.rand(128, 48) < 0.03).float() @ features
    code = encoder(x)
    penalty = (code @ decoder.weight.norm(dim=0)).mean()
    loss = (decoder(code) - x).square().sum(1).mean() + 1.5 * penalty
    opt.zero_grad()
    loss.backward()
    opt.step()
print("units that fire", (code > 0).any(0).sum().item(), "of 48")
print("last loss", loss.item())
