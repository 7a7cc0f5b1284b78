"""bfloat16 training with master weights kept by hand."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 4)).bfloat16()
pairs = [(p, p.detach().float().requires_grad_()) for p in model.parameters()]
opt = torch.optim.AdamW([master for _, master in pairs], 5e-4)
for _step in range(100):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(model(x.bfloat16()).float(), x[:, :4].argmax(1))
    model.zero_grad()
    loss.backward()
    for weight, master in pairs:
        master.grad = weight.grad.float()
    opt.step()
    with torch.no_grad():
        for weight, master in pairs:
            weight.copy_(master)
print("last loss", loss.item())
