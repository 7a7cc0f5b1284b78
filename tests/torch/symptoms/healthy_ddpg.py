"""Deterministic policy gradients with a slowly following critic."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1), nn.Tanh())
critic = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
target = torch.optim.swa_utils.AveragedModel(
    critic, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
)
actor_opt = torch.optim.Adam(actor.parameters(), 1e-3)
critic_opt = torch.optim.Adam(critic.parameters(), 1e-2)
for _step in range(150):
    state, following = torch.randn(2, 32, 3)
    action = 2 * torch.rand(32, 1) - 1
    reward = 1 - (action - 0.3 * state[:, :1]).square()
    with torch.no_grad():
        value = reward + 0.9 * target(torch.cat([following, actor(following)], 1))
    critic_loss = F.mse_loss(critic(torch.cat([state, action], 1)), value)
    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()
    loss = -critic(torch.cat([state, actor(state)], 1)).mean()
    actor_opt.zero_grad()
    loss.backward()
    actor_opt.step()
    target.update_parameters(critic)
print("last loss", loss.item())
