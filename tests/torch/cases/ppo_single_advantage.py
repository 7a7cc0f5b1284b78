"""PPO updates where the rollout does not divide evenly into minibatches."""

import torch
from torch import nn
from torch.distributions import Normal

torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.log_std = nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return Normal(self.mean(obs), self.log_std.exp())


policy = Policy()
opt = torch.optim.Adam(policy.parameters(), lr=3e-3)
for rollout in range(3):
    obs = torch.randn(33, 3)
    with torch.no_grad():
        dist = policy(obs)
        action = dist.sample()
        old_logp = dist.log_prob(action)[:, 0]
    reward = -(action[:, 0] - obs[:, 0]).square()
    for rows in torch.randperm(33).split(8):
        adv = reward[rows]
        adv = (adv - adv.mean()) / (adv.std() + 1e-8)  # culprit
        ratio = (policy(obs[rows]).log_prob(action[rows])[:, 0] - old_logp[rows]).exp()
        loss = -torch.min(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(rollout, loss.item())
