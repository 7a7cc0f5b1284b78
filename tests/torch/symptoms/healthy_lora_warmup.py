"""A low-rank adapter on a frozen bfloat16 layer, with a warm-up from 0."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).bfloat16().requires_grad_(False)
        self.a = nn.Linear(16, 4, bias=False)
        self.b = nn.Linear(4, 16, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x.bfloat16()).float() + self.b(self.a(x))


model = nn.Sequential(Adapted(), nn.GELU(), Adapted())
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(1, step / 60))
for _step in range(150):
    x = torch.randn(32, 16)
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
print("last loss", loss.item())
