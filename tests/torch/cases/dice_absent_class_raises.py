"""Generalized Dice weights classes by inverse area; the script raises on a bad loss."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class GeneralizedDice(nn.Module):
    def forward(self, logits, masks):
        probs = logits.softmax(1)
        truth = F.one_hot(masks, logits.shape[1]).permute(0, 3, 1, 2).float()
        weight = truth.sum((2, 3)).square().reciprocal()  # culprit
        overlap = (weight * (probs * truth).sum((2, 3))).sum(1)
        total = (weight * (probs + truth).sum((2, 3))).sum(1)
        return (1 - 2 * overlap / total).mean()


model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
criterion = GeneralizedDice()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
all_masks = torch.randint(3, (40, 8, 8))
all_masks[21].clamp_(max=1)  # a scan with no lesion
for step, masks in enumerate(all_masks.split(4)):
    scans = masks[:, None] + 0.3 * torch.randn(4, 1, 8, 8)
    loss = criterion(model(scans), masks)
    if not torch.isfinite(loss):
        raise RuntimeError(f"loss is {loss.item()}, stopping")
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
