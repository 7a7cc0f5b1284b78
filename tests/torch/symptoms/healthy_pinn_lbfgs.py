"""A physics-informed network for u' = -u."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
t = torch.linspace(0, 2, 32)[:, None].requires_grad_()


def closure():
    model.zero_grad()
    u = model(t)
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    loss = (slope + u).square().mean() + (u[0, 0] - 1).square()
    loss.backward()
    return loss


adam = torch.optim.Adam(model.parameters(), 5e-3)
for _step in range(60):
    closure()
    adam.step()
lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
for _step in range(15):
    loss = lbfgs.step(closure)
print("last loss", loss.item())
