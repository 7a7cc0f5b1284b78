"""Updates its weights itself, and stops at a bad loss. The fifth target is NaN."""

import torch

model = torch.nn.Linear(2, 1)
for target in [0, 1, 0, 1, torch.nan]:
    loss = (model(torch.ones(2)) - target).square().mean()
    if torch.isnan(loss):
        raise RuntimeError("bad loss")
    model.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
