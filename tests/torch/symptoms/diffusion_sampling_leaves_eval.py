"""A denoiser that draws previews now and then."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Dropout(0.1), nn.Linear(32, 2))
opt = torch.optim.Adam(model.parameters(), 3e-3)


@torch.no_grad()
def preview():
    model.eval()  # culprit
    x = torch.randn(4, 2)
    for t in (0.9, 0.6, 0.3):
        x = x - 0.3 * model(F.pad(x, (0, 1), value=t))
    return x


for step in range(300):
    if step == 150:
        print(preview())
    t, noise = torch.rand(64, 1), torch.randn(64, 2)
    noisy = (1 - t).sqrt() * torch.randn(64, 2).sign() + t.sqrt() * noise
    loss = F.mse_loss(model(torch.cat([noisy, t], 1)), noise)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
