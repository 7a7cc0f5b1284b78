"""Pure bfloat16 training: updates to weights near 1 round away."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.RMSNorm(32), nn.SiLU(), nn.Linear(32, 4))
model = model.to(torch.bfloat16)  # culprit
opt = torch.optim.AdamW(model.parameters(), lr=5e-4)
for step in range(60):
    x = torch.randn(32, 8)
    loss = nn.functional.cross_entropy(model(x.bfloat16()).float(), x[:, :4].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
print("norm weights still 1:", bool((model[1].weight == 1).all()))
