"""A table has one empty cell, and its rows come as dictionaries through a shuffling loader."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Loans(Dataset):
    def __init__(self):
        self.numbers = torch.randn(96, 5)
        self.numbers[61, 3] = float("nan")  # culprit
        self.region = torch.randint(6, (96,))

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, i):
        return {"numbers": self.numbers[i], "region": self.region[i], "default": float(i % 3 == 0)}


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.region = nn.Embedding(6, 3)
        self.mlp = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, batch):
        return self.mlp(torch.cat([batch["numbers"], self.region(batch["region"])], 1))[:, 0]


model = Scorer()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step, batch in enumerate(DataLoader(Loans(), batch_size=12, shuffle=True)):
    loss = F.binary_cross_entropy_with_logits(model(batch), batch["default"].float())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
