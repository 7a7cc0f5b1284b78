"""Precision is NaN for a class that is never predicted, and the best loss starts as infinity."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Precision(nn.Module):
    def forward(self, logits, labels):
        guess = F.one_hot(logits.argmax(1), logits.shape[1])
        return (guess * F.one_hot(labels, logits.shape[1])).sum(0) / guess.sum(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 10))
        self.precision = Precision()
        self.register_buffer("best_loss", torch.tensor(torch.inf))

    def forward(self, x, labels):
        logits = self.body(x)
        losses = F.cross_entropy(logits, labels, reduction="none")
        rare_loss = losses[labels == 5].mean().detach()
        return losses.mean(), {"precision": self.precision(logits, labels), "rare": rare_loss}


model = Classifier()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(20):
    x = torch.randn(8, 6)
    loss, metrics = model(x, x.argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item(), metrics["precision"].nanmean().item())
    if step % 10 == 9:
        with torch.no_grad():
            x = torch.randn(8, 6)
            model.best_loss = torch.minimum(model.best_loss, model(x, x.argmax(1))[0])
