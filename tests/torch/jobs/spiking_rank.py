"""Two ranks, of which only the second meets a bad batch. Each prints what became of its weights."""

import json
import os
import sys

import torch
import torch._dynamo  # the first optimizer would import it
import torch.distributed as dist
from torch import nn


def work(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    skipped = []
    for step in range(40):
        x = torch.randn(32, 4)
        loss = nn.functional.mse_loss(model(x), x[:, :1] + 0.3 * torch.randn(32, 1))
        loss = loss + 1000 * ((rank, step) == (1, 30))  # the shared gradients show nothing
        before = model.module.weight.clone()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if torch.equal(before, model.module.weight):
            skipped.append(step)
    print(json.dumps([skipped, model.module.weight.tolist()]) + "\n", end="", flush=True)
    dist.destroy_process_group()


torch.set_num_threads(1)
torch.multiprocessing.start_processes(work, (sys.argv[1],), nprocs=2, start_method="fork")
