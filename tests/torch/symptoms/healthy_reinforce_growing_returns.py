"""An actor-critic that survives for as long as it picks the safe side."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 5e-3)
for _step in range(150):
    state = torch.randn(16, 30, 2)
    policy = torch.distributions.Categorical(logits=actor(state))
    action = policy.sample()
    alive = (action == (state[..., 0] > 0)).float().cumprod(1)
    acted = F.pad(alive[:, :-1], (1, 0), value=1)
    advantage = alive.flip(1).cumsum(1).flip(1) - critic(state)[..., 0]
    per_move = -policy.log_prob(action) * advantage.detach() + 0.5 * advantage.square()
    loss = (acted * per_move).sum() / acted.sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("mean return", alive.sum(1).mean().item())
print("last loss", loss.item())
