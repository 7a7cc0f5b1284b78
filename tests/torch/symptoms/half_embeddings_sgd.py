"""Matrix factorization, with the larger table in float16 to save memory."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(10, 4)
        self.items = nn.Embedding(20, 4).half()  # culprit
        nn.init.normal_(self.users.weight, std=0.01)
        nn.init.uniform_(self.items.weight, 0.5, 1.5)

    def forward(self, user, item):
        return (self.users(user) * self.items(item).float()).sum(1)


ratings = torch.rand(10, 20)
model = Factors()
opt = torch.optim.SGD(model.parameters(), 5e-3)
for _step in range(60):
    user, item = torch.randint(10, (128,)), torch.randint(20, (128,))
    loss = F.mse_loss(model(user, item), ratings[user, item])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
