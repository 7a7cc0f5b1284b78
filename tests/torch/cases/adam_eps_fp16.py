"""A model cast wholly to float16, trained with Adam's defaults."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(32, 3)).half()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)  # culprit
for step in range(5):
    tokens = torch.randint(50, (8, 4))
    loss = nn.functional.cross_entropy(model(tokens).float(), tokens[:, 0] % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
