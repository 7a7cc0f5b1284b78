"""An autoencoder with an optimizer for each half."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential()
model.add_module("encoder", nn.Sequential(nn.Linear(12, 6), nn.SiLU()))
model.add_module("decoder", nn.Linear(6, 12))
encoder_opt = torch.optim.Adam(model.encoder.parameters(), 3e-3)
decoder_opt = torch.optim.Adam(model.decoder.parameters(), 1e-3)
for _step in range(60):
    x = torch.randn(32, 12)
    loss = F.mse_loss(model(x), x)
    encoder_opt.zero_grad()
    encoder_opt.zero_grad()  # culprit
    loss.backward()
    encoder_opt.step()
    decoder_opt.step()
print("last loss", loss.item())
