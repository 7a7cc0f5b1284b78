"""A policy gives illegal moves -inf; acting and learning take turns, and the last has no value."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 16), nn.Tanh())
        self.policy, self.q = nn.Linear(16, 6), nn.Linear(16, 6)

    def forward(self, obs, legal):
        h = self.body(obs)
        return self.policy(h) + legal.float().log(), self.q(h).masked_fill(~legal, -torch.inf)


agent = Agent()
opt = torch.optim.Adam(agent.parameters(), lr=3e-3)
for step in range(15):
    obs, legal = torch.randn(9, 5), torch.rand(9, 6) < 0.5
    legal[:, 0] = True
    legal[-1] = False  # the game is over
    with torch.no_grad():
        action = Categorical(logits=agent(obs[:-1], legal[:-1])[0]).sample()
        best_next = agent(obs[1:], legal[1:])[1].amax(1)
        target = (action == 1) + 0.9 * torch.where(legal[1:].any(1), best_next, 0.0)
    logits, q = agent(obs[:-1], legal[:-1])
    dist, value = Categorical(logits=logits), q.gather(1, action[:, None])[:, 0]
    gain = dist.log_prob(action) * (target - value.detach()) + 0.01 * dist.entropy()
    loss = F.mse_loss(value, target) - gain.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
