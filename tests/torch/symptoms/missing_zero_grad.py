"""Only the float32 branch of the loop clears the gradients."""

import torch
from torch import nn

torch.manual_seed(0)
MIXED = True
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(60):
    x = torch.randn(32, 6)
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=MIXED):
        loss = nn.functional.mse_loss(model(x).float(), x[:, :1])
    if not MIXED:  # culprit
        opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
print("gradient norm", model[0].weight.grad.norm().item())
