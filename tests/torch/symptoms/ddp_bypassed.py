"""Two ranks call the module inside the DDP wrapper, so gradients are never averaged."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn


def work(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(60):
        x = torch.randn(16, 6)
        pred = model.module(x)  # culprit
        loss = nn.functional.mse_loss(pred, x[:, :1])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(step, loss.item())
    copies = [torch.zeros(16, 6) for _ in range(2)]
    dist.all_gather(copies, net[0].weight.detach())
    if rank == 0:
        print("ranks differ by", (copies[0] - copies[1]).norm().item())
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, args=(f"{folder}/store",), nprocs=2)
