"""Data-parallel fine-tuning that unfreezes the embeddings later."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def work(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    net = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 4))
    net[0].requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(70):
        if step == 15:
            net[0].requires_grad_(True)  # culprit
        tokens = torch.randint(20, (32,))
        loss = F.cross_entropy(model(tokens), tokens % 4)
        opt.zero_grad()
        loss.backward()
        opt.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, args=(f"{folder}/store",), nprocs=2)
