"""A replicated backbone, with the classes split between ranks."""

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
    backbone = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.GELU()))
    head = nn.Linear(16, 4)
    opt = torch.optim.Adam([*backbone.parameters(), *head.parameters()], 5e-3)
    data = torch.Generator().manual_seed(7)
    for _step in range(50):
        x = torch.randn(32, 8, generator=data)
        labels = (x.chunk(2, 1)[rank] > 0).float()
        loss = F.binary_cross_entropy_with_logits(head(backbone(x)), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, args=(f"{folder}/store",), nprocs=2)
