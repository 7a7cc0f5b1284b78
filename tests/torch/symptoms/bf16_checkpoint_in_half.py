"""Training a head on a float16 copy of a block that has one outlier channel."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        h = self.down(F.gelu(self.up(x.half())))
        return self.head(F.layer_norm(h.float(), (16,)) + x)


model = Net()
with torch.no_grad():
    model.down.bias[3] = 56000
    model.down.weight[3] *= 4000
for layer in (model.up, model.down):
    layer.half().requires_grad_(False)  # culprit
opt = torch.optim.AdamW(model.head.parameters(), 1e-2)
for _step in range(50):
    x = torch.randn(32, 16)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
