"""`ddp_bad_sample.py STORE`: DDP, where one rank is given a bad sample. Each saves its state."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
torch.manual_seed(0)
x, y = torch.randn(48, 6), torch.randn(48, 1)
x[21, 4] = torch.nan  # rank 1, step 2, row 2
samples = TensorDataset(x, y)
loader = DataLoader(samples, 4, sampler=DistributedSampler(samples, shuffle=False))
model = DistributedDataParallel(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for batch, target in loader:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch), target).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
updates = {int(state["step"]) for state in optimizer.state.values()}
torch.save({"model": model.state_dict(), "updates": list(updates)}, f"rank{rank}.pt")
dist.destroy_process_group()
