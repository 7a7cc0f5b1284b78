"""TensorFlow's own listener class as our server, and its DebugDumpDir as our reader."""

import asyncio

import numpy as np
import pytest

from dbgstream import Name, Publisher, TensorEvent, Undelivered, connect_sync
from dbgstream._wire.tfdbg.dump import DumpWriter
from tests.tfdbg import reference, samples
from tests.tfdbg.scripted import soon

pytestmark = pytest.mark.peer("tensorflow")


def fingerprints(tensors):
    return [(key.split(":")[0], samples.fingerprint(value)) for key, value in tensors]


async def arrived(tensorflow, publisher):
    await soon(publisher.flush())
    return [(key.split(":")[0], value.tolist()) for key, value in (await tensorflow.seen()).tensors]


@pytest.mark.parametrize("values", [samples.every_kind, samples.chunked])
async def test_it_decodes_every_value(tensorflow, values):
    sent = values()
    async with Publisher(await tensorflow.serve(), close_timeout=100) as publisher:
        for name, value in sent.items():
            await publisher.publish(name, value)
    assert fingerprints((await tensorflow.seen()).tensors) == fingerprints(sent.items())
    assert publisher.counters().sent == len(sent)


async def test_chunked_strings_with_one_key_and_time_stay_apart(tensorflow):
    sent = [("s", np.array([bytes([n]) * 3_000_000] * 2, object)) for n in range(2)]
    async with Publisher(await tensorflow.serve(), close_timeout=100) as publisher:
        for name, value in sent:
            await publisher.publish(name, value, wall_time=1.0)
    assert fingerprints((await tensorflow.seen()).tensors) == fingerprints(sent)


async def test_it_learns_the_graph_of_each_device_and_the_gated_keys(tensorflow):
    graphs = {device: reference.pb.Graph() for device in ("/cpu:0", "/gpu:0")}
    graphs["/cpu:0"].node.add(name="a", op="Const", device="x" * 5_000_000)
    graphs["/gpu:0"].node.add(name="b", op="Relu")
    async with Publisher(await tensorflow.serve() + "/p/q", close_timeout=100) as publisher:
        for device, graph in graphs.items():
            name = Name(graph.node[0].name, 2, device=device)
            publisher.declare([name], graph=graph.SerializeToString())
        for name in ("blocks.0.my_attn/grad", "no:node can have this"):
            await publisher.tap(name, 1.0)
        await publisher.begin_run(["x:0"], ["b:2"])
    seen = await tensorflow.seen()
    names = {"a": 2, "b": 2, "blocks.0.my_attn/grad": 0}
    assert seen.gated == {(name, slot, "DebugIdentity") for name, slot in names.items()}
    assert seen.graphs["/gpu:0"] == {"b": "Relu", "__dbg_b:2_0_DebugIdentity": "DebugIdentity"}
    assert seen.graphs["/cpu:0"]["a"] == "Const"
    last = seen.metadata[-1]
    assert (last["output_names"], last["grpc_path"]) == (["b:2"], "/p/q")


async def test_it_gates_us_from_the_next_step(tensorflow):
    async with Publisher(await tensorflow.serve()) as publisher:
        await publisher.ready()
        for step, change in enumerate([tensorflow.watch, tensorflow.seen, tensorflow.unwatch], 1):
            await (change() if step == 2 else change("x"))
            publisher.step()
            await soon(publisher.flush())
            await publisher.tap("x", step)
            await publisher.tap("y", step)
            await soon(publisher.flush())
        assert await arrived(tensorflow, publisher) == [("x", 1), ("x", 2)]
    assert {run["global_step"] for run in (await tensorflow.seen()).metadata} == {0, 1, 2, 3}


async def test_it_pauses_a_blocking_job(tensorflow):
    url = await tensorflow.serve()
    await tensorflow.watch("x", breakpoint=True)

    def job():
        with connect_sync(url, close_timeout=100) as publisher:
            publisher.ready()
            return [publisher.tap("x", n) for n in range(3)]

    running = asyncio.ensure_future(asyncio.to_thread(job))
    for count in (1, 2):
        assert await tensorflow.wait_held() == "x"
        assert not (await asyncio.wait([running], timeout=0.2))[0]
        assert len((await tensorflow.seen()).tensors) == count
        if count == 2:
            await tensorflow.unwatch("x")  # which rides on the reply that ends the pause
        await tensorflow.release()
    assert await soon(running) == [0, 1, 2]
    assert [value for _, value in (await tensorflow.seen()).tensors] == [0, 1]


async def test_a_handler_that_raises_costs_that_stream_and_not_the_gates(tensorflow):
    url = await tensorflow.serve()
    await tensorflow.watch("x")
    async with Publisher(url) as publisher:
        await publisher.publish("poison", 0)
        with pytest.raises(Undelivered, match="no poison, please"):
            await soon(publisher.flush())
        await publisher.tap("x", 1)
        assert await arrived(tensorflow, publisher) == [("x", 1)]


async def test_its_reader_loads_every_value_of_a_dump(tensorflow, tmp_path):
    sent = samples.every_kind() | {"scope/large": samples.chunked()["three_chunks"]}
    sent["blocks.0>attn/grad"] = np.array([b"x" * 5_120_000], object)
    async with Publisher(f"file://{tmp_path}", close_timeout=100) as publisher:
        for name, value in sent.items():
            await publisher.tap(name, value)
    assert fingerprints((await tensorflow.load_dump(tmp_path)).tensors) == fingerprints(
        sent.items()
    )


async def test_its_reader_checks_a_dump_against_the_graph(tensorflow, tmp_path):
    device, graph = "/job:localhost/replica:0/task:0/device:CPU:0", reference.pb.Graph()
    graph.node.add(name="a", op="Const", device=device)
    graph.node.add(name="s/b", op="Neg", input=["a"], device=device)
    async with Publisher(f"file://{tmp_path}", close_timeout=100) as publisher:
        publisher.declare([Name("a", device=device)], graph=graph.SerializeToString())
        for step in range(2):
            await publisher.begin_run(fetches=["s/b:0"])
            await publisher.tap("a", step, device=device, wall_time=5.0)
            await publisher.tap("s/b", -step, slot=1, op="DebugNanCount", device=device)
            publisher.step()
    dump = await tensorflow.load_dump(tmp_path)
    keys = ["a:0:DebugIdentity", "s/b:1:DebugNanCount"] * 2
    assert dump.tensors == list(zip(keys, [0, 0, 1, -1], strict=True))
    assert (dump.devices, dump.nodes, dump.fetches) == ([device], ["a", "s/b"], [["s/b:0"]] * 2)
    DumpWriter(tmp_path).write(
        TensorEvent("outside", device=device, dtype="int64", value=np.array(1))
    )
    assert len((await tensorflow.load_dump(tmp_path, validate=False)).tensors) == 5


async def test_its_reader_tells_opaque_from_uninitialized(tensorflow, tmp_path):
    writer = DumpWriter(tmp_path)
    writer.write(TensorEvent("queue", dtype="resource", missing="opaque"))
    writer.write(TensorEvent("v", dtype="float32", shape=(2,), missing="uninitialized"))
    assert [state for _, state in (await tensorflow.load_dump(tmp_path)).tensors] == [True, False]
