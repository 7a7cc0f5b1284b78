"""Bilinear pooling with a hand-written signed root, whose backward divides by its result."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SignedRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        root = x.abs().sqrt()
        ctx.save_for_backward(root)
        return x.sign() * root

    @staticmethod
    def backward(ctx, grad):
        (root,) = ctx.saved_tensors
        return grad / (2 * root)


class BilinearPool(nn.Module):
    def forward(self, maps):
        flat = maps.flatten(2)
        gram = (flat @ flat.mT).flatten(1) / flat.shape[2]
        return SignedRoot.apply(gram)  # culprit


model = nn.Sequential()
model.add_module("conv", nn.Conv2d(3, 4, 3, bias=False))
model.add_module("pool", BilinearPool())
model.add_module("head", nn.Linear(16, 5))
opt = torch.optim.SGD(model.parameters(), lr=1e-2)
photos = torch.randn(48, 3, 6, 6)
photos[28] = 0  # failed to decode
for step, x in enumerate(photos.split(6)):
    loss = F.cross_entropy(model(x), torch.randint(5, (6,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
