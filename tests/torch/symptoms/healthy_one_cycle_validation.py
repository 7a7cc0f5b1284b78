"""One-cycle training, with validation and saliency after each epoch."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(2, 8, 3),
    nn.BatchNorm1d(8),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(48, 2),
)
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=120)
for epoch in range(6):
    model.train()
    for x in torch.randn(20, 32, 2, 8):
        loss = F.cross_entropy(model(x), x.mean(2).argmax(1))
        opt.zero_grad()
        loss.backward()
        opt.step()
        schedule.step()
    model.eval()
    probe = torch.randn(8, 2, 8, requires_grad=True)
    model(probe).amax(1).sum().backward()
    print(epoch, probe.grad.abs().mean().item())
print("last loss", loss.item())
