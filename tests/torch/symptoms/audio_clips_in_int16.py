"""A waveform denoiser."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.PReLU(), nn.Conv1d(8, 1, 5, padding=2))
opt = torch.optim.Adam(model.parameters(), 3e-3)
for step in range(100):
    clean = 0.5 * (torch.rand(12, 1, 1) * torch.arange(32)).sin()
    noisy = clean + 0.1 * torch.randn_like(clean)
    if step == 60:
        noisy[[2, 9]] *= 32768  # culprit
    loss = F.l1_loss(model(noisy), clean)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
print("last loss", loss.item())
