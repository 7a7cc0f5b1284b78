"""A denoiser trained on tiny batches."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 32), nn.SiLU(), nn.Linear(32, 4))
opt = torch.optim.AdamW(model.parameters(), 5e-3)
for _step in range(400):
    t, noise = torch.rand(1, 1).expand(2, 1), torch.randn(2, 4)
    noisy = (1 - t).sqrt() * 0.5 * torch.randn(2, 4) + t.sqrt() * noise
    loss = F.mse_loss(model(torch.cat([noisy, t], 1)), noise)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
