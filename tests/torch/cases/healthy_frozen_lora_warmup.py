"""A frozen backbone kept in eval mode, zero-initialised LoRA and gate, and warm-up from 0."""

import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
        )
        self.backbone.requires_grad_(False)
        self.lora_a, self.lora_b = nn.Linear(6, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.lora_b.weight)
        self.branch, self.gate = nn.Linear(16, 16), nn.Parameter(torch.zeros(()))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        h = self.backbone(x) + self.lora_b(self.lora_a(x))
        return self.head(h + self.gate * self.branch(h))


model = Net()
model.backbone.eval()
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(1.0, step / 20))
for step in range(60):
    x = torch.randn(32, 6)
    loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
    print(step, loss.item())
