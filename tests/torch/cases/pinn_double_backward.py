"""A PINN with a feature for a crack tip, whose second derivative is infinite at the tip."""

import torch
from torch import nn

torch.manual_seed(0)


class TipFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.stretch = nn.Parameter(torch.ones(1))

    def forward(self, x):
        distance = (self.stretch * x).abs()
        singular = distance.pow(1.5)  # culprit
        return torch.cat([x, singular], 1)


model = nn.Sequential(TipFeatures(), nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step, points in enumerate([8, 10, 12, 16, 17, 20, 24]):
    x = ((2 * torch.arange(points) - (points - 1)) / points)[:, None].requires_grad_()
    u = model(x)
    (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    loss = (u_x + u - torch.cos(x)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
