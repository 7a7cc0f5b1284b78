"""A Gaussian process whose Matern kernel takes the root of each point's distance to itself."""

import torch
from torch import nn

torch.manual_seed(0)


class Matern32(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_length = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        scaled = x / self.log_length.exp()
        squared = (scaled[:, None] - scaled[None]).square().sum(-1)
        r = torch.sqrt(3 * squared)  # culprit
        return (1 + r) * torch.exp(-r)


class GP(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Matern32()
        self.log_noise = nn.Parameter(torch.tensor(-2.0))

    def forward(self, x, y):
        cov = self.kernel(x) + self.log_noise.exp() * torch.eye(len(x))
        root, _ = torch.linalg.cholesky_ex(cov)
        return 0.5 * (y * torch.cholesky_solve(y, root)).sum() + root.diagonal().log().sum()


model = GP().double()
opt = torch.optim.Adam(model.parameters(), lr=0.05)
x = torch.randn(20, 2).double()
y = x[:, :1].sin()
for step in range(5):
    loss = model(x, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
