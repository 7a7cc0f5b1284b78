"""Run by torchrun on two ranks: `ranks.py STORE [URL_OF_RANK_0 URL_OF_RANK_1]`.

With no URLs it is a plain DDP job, in which rank 1 meets a fault at step 2.
"""

import atexit
import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import dbgstream
import dbgstream.torch
from tests.torch import models

store, *urls = sys.argv[1:]
rank = int(os.environ["RANK"])
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)


def train(run, sharded=False, fault=None):
    torch.manual_seed(0)
    model = wrapped = models.Net()
    if sharded:
        for part in (*model.blocks, model):
            fully_shard(part, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    plant = models.at(2, model.blocks[1].spot, "function", fault) if rank == 1 else None
    with contextlib.ExitStack() as stack:
        if run:
            dbg = stack.enter_context(dbgstream.connect_sync([urls[rank]], run=run))
            dbg.ready()
            stack.enter_context(dbgstream.torch.attach(model, dbg, optimizer=optimizer, trap=True))
        return models.train(wrapped, optimizer, 4, plant)


def collectives_and_losses(run):
    before = dist.group.WORLD._get_sequence_number_for_group()
    losses = train(run, sharded=True)
    collectives = dist.group.WORLD._get_sequence_number_for_group() - before
    assert collectives
    return collectives, losses


if urls:
    train("held")
    train("ddp backward", fault=models.root_of_zero)
    train("fsdp forward", sharded=True, fault=models.log_of_negative)
    train("fsdp backward", sharded=True, fault=models.root_of_zero)
    assert collectives_and_losses("shards") == collectives_and_losses(None)
else:
    train(None, fault=models.log_of_negative)
dist.destroy_process_group()
# PyTorch now and then aborts a gloo job while the interpreter shuts down, with or without us.
atexit._run_exitfuncs()
os._exit(0)
