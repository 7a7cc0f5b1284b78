"""Soft actor-critic updates; tanh rounds to exactly 1 for one far-out observation."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        self.log_std = nn.Parameter(torch.full((2,), -1.0))

    def forward(self, obs):
        noise = torch.randn(len(obs), 2)
        action = torch.tanh(self.mean(obs) + self.log_std.exp() * noise)
        squash = torch.log(1 - action.square())  # culprit
        return action, (-0.5 * noise.square() - self.log_std - squash).sum(1)


actor = Actor()
critic = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
actor_opt = torch.optim.Adam(actor.parameters(), lr=3e-4)
critic_opt = torch.optim.Adam(critic.parameters(), lr=3e-4)
observations = torch.randn(128, 4)
observations[91] *= 400  # the simulator blew up
for step, obs in enumerate(observations.split(16)):
    taken = torch.rand(16, 2) * 2 - 1
    critic_loss = F.smooth_l1_loss(critic(torch.cat([obs, taken], 1))[:, 0], -taken.square().sum(1))
    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()
    action, log_prob = actor(obs)
    actor_loss = (0.2 * log_prob - critic(torch.cat([obs, action], 1))[:, 0]).mean()
    actor_opt.zero_grad()
    actor_loss.backward()
    actor_opt.step()
    print(step, critic_loss.item(), actor_loss.item())
