"""Q-learning with a target network."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
q = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
target = copy.deepcopy(q).eval()
opt = torch.optim.Adam(q.parameters(), 1e-2)
for step in range(300):
    state, action = torch.randn(32, 4), torch.randint(2, (32, 1))
    reward = 1 + 0.3 * state[:, :1] * (2 * action - 1) + 0.3 * torch.randn(32, 1)
    with torch.no_grad():
        value = reward + 0.9 * target(0.6 * state + 0.8 * torch.randn(32, 4)).amax(1, keepdim=True)
    loss = F.smooth_l1_loss(q(state).gather(1, action), value)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 25 == 24:
        target.load_state_dict(q.state_dict())
print("last loss", loss.item())
