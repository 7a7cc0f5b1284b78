"""Distillation with a hand-written KL; a very sure teacher has probabilities of exactly 0."""

import torch
from torch import nn

torch.manual_seed(0)
teacher = nn.Linear(6, 5).requires_grad_(False)
teacher.weight *= 8
student = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 5))
opt = torch.optim.Adam(student.parameters(), lr=1e-2)


def distil(student_logits, teacher_logits):
    p = teacher_logits.softmax(1)
    log_p = torch.log(p)  # culprit
    log_q = student_logits.log_softmax(1)
    return (p * (log_p - log_q)).sum(1).mean()


for step in range(10):
    x = torch.randn(8, 6)
    if step == 6:
        x[5] *= 25
    loss = distil(student(x), teacher(x))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
