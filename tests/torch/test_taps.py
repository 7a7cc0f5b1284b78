"""`tap` with the tensors of PyTorch and JAX."""

import asyncio
import subprocess
import sys

import anyio
import numpy as np
import pytest

import dbgstream
from tests.support import free_port
from tests.torch.support import assert_same, torch

pytestmark = pytest.mark.peer("torch")


def test_a_tap_returns_the_same_tensor_and_sends_its_value(rig):
    rig.watch("x")
    tensor = torch.randn(3, 2, requires_grad=True).T
    assert rig.dbg.tap("x", tensor) is tensor
    assert_same(rig.value("x"), tensor)


def test_an_edit_keeps_the_type_and_autograd(rig):
    x = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    edited = rig.edit("y", lambda: rig.dbg.tap("y", x * 2), lambda value: value + value)
    assert (edited.dtype, edited.tolist()) == (torch.bfloat16, [4, 4, 4])
    edited.square().sum().backward()
    assert x.grad.tolist() == [16, 16, 16]


def test_lazy_conjugates_and_expanded_tensors_arrive_as_their_values(rig):
    rig.watch("*")
    rig.dbg.tap("conjugate", torch.tensor([1 + 2j]).conj())
    rig.dbg.tap("expanded", torch.tensor(1.5, dtype=torch.bfloat16).expand(2, 2))
    assert rig.value("conjugate").tolist() == [1 - 2j]
    assert rig.value("expanded").tolist() == [[1.5, 1.5], [1.5, 1.5]]


@pytest.mark.parametrize("mode", ["stats", "values"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_tapped_tensors_memory_can_still_be_freed(rig, mode, dtype, is_subclass):
    rig.watch("x", mode)
    tensor = torch.ones(3, dtype=getattr(torch, dtype))
    if is_subclass:
        tensor = tensor.as_subclass(type("Tagged", (torch.Tensor,), {}))
    rig.dbg.tap("x", tensor)
    tensor.untyped_storage().resize_(0)
    rig.dbg.tap("x", tensor)
    whole, freed = rig.events()
    assert (whole.dtype, whole.stats.count, whole.stats.mean) == (dtype, 3, 1)
    assert (freed.shape, freed.value) == ((3,), None) and "freed" in freed.missing


def test_tensors_in_a_tuple_stay_resizable_and_come_back_from_an_edit_as_tensors(rig):
    state = torch.ones(2), torch.ones(2, requires_grad=True)
    edited = rig.edit("state", lambda: rig.dbg.tap("state", state), lambda _: [[2, 3], [2, 3]])
    assert [(x.tolist(), x.requires_grad) for x in edited] == [([2, 3], False), ([2, 3], True)]
    assert type(edited) is tuple and state[0].resize_(100).numel() == 100


def test_torchs_own_tuples_come_back_from_an_edit(rig):
    best = torch.tensor([1.0, 3, 2]).topk(2)
    edited = rig.edit("best", lambda: rig.dbg.tap("best", best), lambda _: [[0.5, 2], [0, 2]])
    assert (edited.values.tolist(), edited.indices.dtype) == ([0.5, 2], torch.int64)


def test_a_tensor_whose_memory_has_shrunk_is_not_read(rig):
    rig.watch("x")
    whole = torch.ones(1000, 1000)
    views = whole[0], whole[1], whole[:, 0]
    whole.untyped_storage().resize_(4000)
    for view in views:
        rig.dbg.tap("x", view)
    assert [event.value is None for event in rig.events()] == [False, True, True]


def test_a_gradient_that_autograd_knows_to_be_zero_arrives_as_zeros(rig):
    rig.watch("x")
    x = torch.ones(8, 4, requires_grad=True) * 2
    x.register_hook(lambda gradient: rig.dbg.tap("x", gradient))
    x.sgn().sum().backward()
    assert_same(rig.value("x"), torch.zeros(8, 4))


async def test_a_tensor_that_is_freed_while_its_publish_waits_arrives_whole():
    port, tensor = free_port(), torch.arange(1 << 24, dtype=torch.int32)
    async with dbgstream.Publisher(f"grpc://127.0.0.1:{port}") as publisher:
        publishing = asyncio.create_task(publisher.publish("x", tensor))
        await anyio.wait_all_tasks_blocked()
        tensor.untyped_storage().resize_(0)
        async with dbgstream.Listener(port) as listener, listener.subscribe("x") as events:
            await publishing
            event = await anext(events)
    np.testing.assert_array_equal(event.value, np.arange(1 << 24))


def test_a_tensor_inside_vmap_says_why_it_has_no_value(rig):
    rig.watch("x")
    torch.vmap(lambda row: rig.dbg.tap("x", row))(torch.ones(2, 3))
    (event,) = rig.events()
    assert (event.shape, event.value) == ((3,), None)
    assert "torch.func" in event.missing


@pytest.mark.peer("jax")
def test_jax_arrays_are_sent_and_edited(rig):
    import jax

    array = jax.numpy.arange(4, dtype="bfloat16")
    edited = rig.edit("x", lambda: rig.dbg.tap("x", array), lambda value: value[::-1])
    assert isinstance(edited, jax.Array)
    assert (edited.dtype, edited.devices()) == (array.dtype, array.devices())
    assert edited.tolist() == [3, 2, 1, 0]
    weak = rig.edit("weak", lambda: rig.dbg.tap("weak", jax.numpy.asarray(2.0)), np.negative)
    assert ((weak * array).dtype, weak) == (array.dtype, -2)
    rig.watch("traced")
    np.testing.assert_array_equal(jax.jit(lambda x: rig.dbg.tap("traced", x))(array), array)
    assert "dbgstream.jax.tap" in rig.events("traced")[0].missing


def test_taps_import_no_framework():
    code = (
        "import sys, dbgstream; dbg = dbgstream.connect_sync([]); dbg.tap('x', [1], gated=False);"
        "dbgstream.why; assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
