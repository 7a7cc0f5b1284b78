"""An image autoencoder whose pixels were never divided by 255."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.LeakyReLU(), nn.ConvTranspose2d(8, 1, 3), nn.Sigmoid())
opt = torch.optim.Adam(model.parameters(), 1e-2)
for _step in range(60):
    x = torch.randint(256, (8, 1, 8, 8)).float()  # culprit
    loss = F.mse_loss(model(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
