"""`rank_cases.py RANK STORE URL`: one of two ranks, through many ways to train.

Each is a run of its own, and asserts what only the job can know.
"""

import contextlib
import functools
import math
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dbgstream
import dbgstream.torch
from tests.torch import models

rank, store, url = int(sys.argv[1]), *sys.argv[2:]
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")


@contextlib.contextmanager
def trapped(run, model, optimizer, policy="continue"):
    with contextlib.ExitStack() as stack:
        if run:
            dbg = stack.enter_context(dbgstream.connect_sync(url, run=run, rank=rank))
            dbg.ready()
            options = {"optimizer": optimizer, "trap": True, "on_fault": policy}
            stack.enter_context(dbgstream.torch.attach(model, dbg, **options))
        yield dbg if run else None
    dist.barrier()


def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    if kind == "fsdp":
        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh)
    run = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
    return model, run, torch.optim.AdamW(model.parameters(), 0.01)


def train(name, kind, policy, steps):
    """Only rank 1's first micro-batch of step 2 is bad. Returns the state, and the collectives."""
    model, run, optimizer = build(kind)
    data = torch.randn(5, 2, 8, 4, generator=torch.Generator().manual_seed(rank))
    data[2, 0, 5, 0] = math.nan if rank == 1 else 0
    with trapped(name, model, optimizer, policy):
        begun = dist.group.WORLD._get_sequence_number_for_group()
        for step in steps:
            with run.no_sync() if kind == "ddp" else contextlib.nullcontext():
                run(data[step, 0]).square().mean().backward()
            run(data[step, 1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        collectives = dist.group.WORLD._get_sequence_number_for_group() - begun
    tensors = [
        *model.parameters(),
        *(t for each in optimizer.state.values() for t in each.values()),
    ]
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors], collectives


def policies(kind):
    expected, collectives = train(None, kind, None, [0, 1, 3, 4])
    for policy in ("skip", "pause"):
        state, _ = train(f"{kind} {policy}", kind, policy, range(5))
        torch.testing.assert_close(state, expected, rtol=0, atol=0)
    extra = train(f"{kind} healthy", kind, "skip", [0, 1, 3, 4])[1] - collectives
    assert extra == 0  # the one that sharded ranks need is in a group of its own
    assert (
        train(f"{kind} continue", kind, "continue", range(5))[1]
        == train(None, kind, None, range(5))[1]
    )
    try:
        train(f"{kind} stop", kind, "stop", range(5))
    except dbgstream.Stopped as stopped:
        assert (stopped.path is not None) == (kind == "fsdp" or rank == 0)
        assert not stopped.path or torch.load(stopped.path, weights_only=True)["step"] == 2
    else:
        raise AssertionError("it did not stop")


def trap_on_one_rank():
    model, run, optimizer = build("ddp")
    with trapped("one rank" if rank == 0 else None, model, optimizer, "skip"):
        models.train(lambda x: run(x[0]), optimizer, 2, lambda step, x: step and x.fill_(math.nan))
    assert model[0].weight.isnan().any()


def loose_parameter():
    """DDP does not average its gradient, which is bad on one rank only."""
    model, run, _ = build("ddp")
    scale = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.01)
    with trapped("loose", model, optimizer, "skip"):
        for step in range(4):
            penalty = (scale * ((step, rank) != (2, 1))).sqrt()
            (run(torch.randn(8, 4)).square().mean() + penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = [torch.empty(8, 4), torch.empty(8, 4)]
    dist.all_gather(weights, model[0].weight.detach())
    assert torch.equal(*weights) and scale.isfinite()


def out_of_step():
    model, _, optimizer = build("local")
    with trapped("out of step", model, optimizer, "skip") as dbg:
        dbg.step(5 * rank)
        models.train(lambda x: model(x[0]), optimizer, 2 + rank)


def first_fsdp():
    torch.manual_seed(0)
    net = models.Net()
    spot = net.blocks[1].spot
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    model = FullyShardedDataParallel(
        net, auto_wrap_policy=ModuleWrapPolicy({models.Block}), **options
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trapped("fsdp1", model, optimizer):
        models.train(
            model,
            optimizer,
            4,
            models.at(2, spot, "function", models.root_of_zero) if rank else None,
        )


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.fc = nn.Parameter(torch.ones(4)), nn.Linear(4, 4)
        self.kept = torch.ones(4)

    def forward(self, x):
        return self.fc(x) + (self.gain * self.kept).sqrt()


def in_another_shard(run, policy):
    """Rank 1 spoils only gradients that rank 0 keeps."""
    torch.manual_seed(0)
    model = net = nn.Sequential(nn.Linear(4, 4), last := Gain())
    if run.startswith("fsdp1"):
        model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        fully_shard(net, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def plant(step, x):
        last.kept[0] = (step, rank) != (2, 1)

    with trapped(run, model, optimizer, policy):
        models.train(model, optimizer, 3, plant)


def pipeline(run, position):
    torch.manual_seed(rank)
    layers = [nn.Linear(8, 8), nn.Linear(8, 8)]
    layers.insert(position, spot := models.Apply())
    model = nn.Sequential(*layers)
    schedule = ScheduleGPipe(
        PipelineStage(model, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trapped(run, model, optimizer):
        for step in range(4):
            spot.function = models.root_of_zero if (step, rank) == (2, 1) else None
            optimizer.zero_grad()
            x = torch.randn(8, 8)
            schedule.step(x) if rank == 0 else schedule.step(target=x)
            optimizer.step()


def tensor_parallel():
    def losses(run):
        torch.manual_seed(0)
        mlp = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        parallelize_module(mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        saved = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        model = models.Apply(
            lambda x: checkpoint(lambda x: x + mlp(x), x, use_reentrant=False, context_fn=saved)
        )
        model.mlp = mlp
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with trapped(run, model, optimizer):
            return models.train(model, optimizer, 3)

    assert losses("tensor parallel") == losses(None)


def communicating():
    def gathered(x):
        dist.all_reduce(x.detach().sum())
        return x * 1

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), models.Apply(gathered), models.Apply())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trapped("communicating", model, optimizer):
        models.train(
            model,
            optimizer,
            4,
            models.at(2, model[2], "function", models.log_of_negative) if rank else None,
        )


policies("ddp")
policies("fsdp")
trap_on_one_rank()
loose_parameter()
out_of_step()
first_fsdp()
in_another_shard("fsdp1 shard", "continue")
in_another_shard("fsdp shard", "continue")
in_another_shard("fsdp shard skipped", "skip")
pipeline("pipeline", 1)
pipeline("pipeline edge", 0)
tensor_parallel()
communicating()
dist.destroy_process_group()
os._exit(0)  # PyTorch now and then aborts a gloo job while the interpreter shuts down
