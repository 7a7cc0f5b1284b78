"""Validation in mid-epoch switches to eval mode, and nothing switches back."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 3)
)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
held_out = torch.randn(64, 6)


def validate():
    model.eval()  # culprit
    with torch.no_grad():
        return (model(held_out).argmax(1) == held_out[:, :3].argmax(1)).float().mean().item()


model.train()
for step in range(60):
    x = torch.randn(32, 6)
    loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
    if step % 10 == 9:
        print("accuracy", validate())
print("batches seen by the norm", model[1].num_batches_tracked.item())
