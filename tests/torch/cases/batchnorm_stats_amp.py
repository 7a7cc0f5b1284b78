"""Mixed precision: the scaler skips an overflowed step, and validation is NaN ever after."""

import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 16)
        self.norm = nn.BatchNorm1d(16)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        x = self.stem(x)  # culprit
        x = self.norm(x)
        return self.head(x.relu())


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
for step in range(10):
    x = torch.randn(16, 6)
    y = (x[:, 0] > 0).long()
    if step == 4:
        x[9] *= 2e5  # one row in the wrong unit
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(x), y)
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    print(step, loss.item())
model.eval()
with torch.no_grad():
    print("validation", model(torch.randn(16, 6)).mean().item())
