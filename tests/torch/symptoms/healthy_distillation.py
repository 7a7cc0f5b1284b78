"""Distillation, with the teacher and the student in one module."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Distiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(
            nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 5)
        ).eval()
        self.student = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 5))

    def forward(self, x):
        with torch.no_grad():
            soft = (4 * self.teacher(x)).softmax(1)
        return F.kl_div(self.student(x).log_softmax(1), soft, reduction="batchmean")


model = Distiller()
opt = torch.optim.Adam(model.student.parameters(), 5e-3)
for _step in range(100):
    loss = model(torch.randn(32, 8))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
