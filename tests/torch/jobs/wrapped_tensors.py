"""Two ranks, of which only the first reads: a collective would wait for ever, or be counted."""

import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from dbgstream._core import frameworks
from dbgstream.torch import _compat, _values

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
rank = int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
mine = torch.arange(4.0) + 10 * rank


def check(tensor, expected):
    before = _compat.collectives_begun()
    assert frameworks.to_array(tensor)[1].tolist() == expected
    assert frameworks.describe(tensor) == ("float32", (4,))
    assert _values.summarize(tensor).mean == np.mean(expected)
    edited = frameworks.restore(tensor, np.full(4, 7, "f"))
    assert frameworks.to_array(edited)[1].tolist() == [7] * 4
    assert frameworks.to_array(tensor)[1].tolist() == expected
    assert _compat.collectives_begun() == before


for placement in (Shard(0), Partial(), Replicate()):
    spread = DTensor.from_local(mine, mesh, [placement], run_check=False)
    if rank == 0:
        check(spread, [0, 1, 2, 3])

leaf = mine.clone().requires_grad_()
edited = frameworks.restore(DTensor.from_local(leaf, mesh, [Shard(0)]), np.full(4, 7, "f"))
edited.to_local().square().sum().backward()
assert (edited.placements, leaf.grad.tolist()) == ((Shard(0),), [14] * 4)

partial = DTensor.from_local(mine, mesh, [Partial()])
for begin in (
    lambda: all_reduce(mine, "sum", mesh),
    lambda: partial.redistribute(mesh, [Replicate()], async_op=True),
):
    dist.barrier()
    time.sleep(0.3 * rank)  # so that the first rank reads before the sum exists
    pending = begin()
    assert isinstance(_compat.local_shard(pending), AsyncCollectiveTensor)
    if rank == 0:
        check(pending, [10, 12, 14, 16])
    assert _compat.local_shard(pending + 0).tolist() == [10, 12, 14, 16]
dist.destroy_process_group()
