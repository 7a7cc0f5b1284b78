"""Mean aggregation with scatter and in-place ops; one graph has a node that no edge reaches."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
NODES = 10


class MeanConv(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.message = nn.Linear(n_in, n_out)
        self.own = nn.Linear(n_in, n_out)

    def forward(self, x, edges):
        src, dst = edges
        messages = self.message(x)[src]
        out = x.new_zeros(len(x), messages.shape[1])
        out.scatter_add_(0, dst[:, None].expand_as(messages), messages)
        degree = torch.bincount(dst, minlength=len(x))
        out.div_(degree[:, None])  # culprit
        out += self.own(x)
        return out


class GNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = MeanConv(5, 16), MeanConv(16, 3)

    def forward(self, x, edges):
        return self.conv2(F.relu(self.conv1(x, edges), inplace=True), edges)


model = GNN()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(8):
    edges = torch.stack([torch.randint(NODES, (3 * NODES,)), torch.arange(NODES).repeat(3)])
    if step == 3:
        edges = edges[:, edges[1] != 7]
    x = torch.randn(NODES, 5)
    loss = F.cross_entropy(model(x, edges), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
