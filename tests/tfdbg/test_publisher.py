"""A Publisher that speaks tfdbg: to a scripted server, and to our own listener."""

import asyncio
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from grpclib import GRPCError, Status

from dbgstream import (
    ConnectTimeout,
    FlushTimeout,
    LimitExceeded,
    Listener,
    Name,
    Publisher,
    Undelivered,
    Unsupported,
)
from tests.tfdbg import samples
from tests.tfdbg.reference import DISABLED, READ_ONLY, READ_WRITE, reply
from tests.tfdbg.scripted import TfdbgServer, drain, soon, take

LONG = b"A" * 5000 * 1024


@pytest.fixture
async def server():
    async with TfdbgServer().serving() as server:
        yield server


async def tell(server, publisher, **states):
    server.changes.append(reply(**states))
    await soon(publisher.flush())


async def test_a_server_without_the_native_protocol_gets_tfdbg(server):
    async with Publisher(server.url, run="r") as publisher:
        await publisher.publish("foo/x", np.float32([1, 2]), slot=1, op="Op", device="/cpu:0")
        await soon(publisher.flush())
    (value,) = server.tensors
    assert (value.node_name, value.tensor.tensor_content) == ("foo/x:1:Op", b"\0\0\x80?\0\0\0@")
    assert b'"device": "/cpu:0"' in value.metadata.plugin_data.content
    assert publisher.counters().sent == 1


async def test_insisting_on_native_is_an_error_at_once(server):
    async with Publisher(server.url, protocol="native", connect_timeout=600) as publisher:
        with pytest.raises(Unsupported, match="does not speak the native protocol"):
            await soon(publisher.ready())
    assert not server.metadata


@pytest.mark.parametrize("state", [READ_ONLY, READ_WRITE])
async def test_three_rounds_with_changes_after_the_half_close(server, state):
    async with Publisher(server.url) as publisher:
        await publisher.publish("x", 0)
        await tell(server, publisher, x=state)
        assert publisher.is_open("x")
        assert not any(publisher.is_open(*key) for key in [("y",), ("x", 1), ("x", 0, "Other")])
        if state == READ_WRITE:
            server.breakpoints.add("x")
        second = asyncio.ensure_future(publisher.publish("x", 1, gated=True))
        if state == READ_WRITE:
            await soon(server.held.get())
            assert not (await asyncio.wait([second], timeout=0.2))[0]
            server.release.put_nowait(b"")
        await soon(second)
        await tell(server, publisher, x=DISABLED)
        await publisher.publish("x", 2, gated=True)
    assert [value.tensor.tensor_content[0] for value in server.tensors] == [0, 1]


async def test_state_zero_does_nothing_and_an_unknown_one_opens(server):
    async with Publisher(server.url) as publisher:
        await tell(server, publisher, a=READ_ONLY, b=0, c=9, d=DISABLED)
        await tell(server, publisher, a=0)
        assert [name for name in "abcd" if publisher.is_open(name)] == ["a", "c"]


@pytest.mark.parametrize("index", [0, 1])
async def test_a_string_past_the_chunk_size_is_refused_and_the_rest_goes_on(server, index):
    value = np.array([b"A"] * index + [LONG], object)
    text = f"string value at index {index} from debug node s:0:DebugIdentity does not fit gRPC "
    async with Publisher(server.url) as publisher:
        with pytest.raises(LimitExceeded, match=text + "message size limit"):
            await publisher.publish("s", value)
        assert await publisher.tap("s", value, gated=False) is value
        await publisher.publish("fits", np.array([LONG[:4_096_000]] * 2, object))
        await soon(publisher.flush())
    assert server.names == ["fits", "fits"]
    assert (publisher.counters().sent, publisher.counters().dropped) == (1, 1)


async def test_native_carries_that_string():
    async with Listener(port=0) as listener, listener.subscribe() as events:
        async with Publisher(listener.url) as publisher:
            await publisher.publish("s", [b"A", LONG])
        assert (await soon(anext(events))).value.tolist() == [b"A", LONG]


async def test_a_dtype_that_tensorflow_lacks_is_refused(server):
    async with Publisher(server.url) as publisher:
        with pytest.raises(Unsupported, match="tfdbg has no dtype float8_e3m4"):
            await publisher.publish("x", np.zeros(2, ml_dtypes.float8_e3m4))


async def test_each_step_has_a_stream_and_each_graph_is_sent_when_it_changes(server):
    async with Publisher(server.url) as publisher:
        await publisher.ready()
        for step, device in enumerate(["cpu", "gpu", "gpu"], 1):
            publisher.declare([Name("x" + device, device=device)])
            publisher.step(step)
            await publisher.publish("x" + device, step, device=device)
            await soon(publisher.flush())
    assert list(dict.fromkeys(run["global_step"] for run in server.metadata)) == [0, 1, 2, 3]
    assert [(device, graph.node[0].name) for device, graph in server.graphs] == [
        ("cpu", "xcpu"),
        ("gpu", "xgpu"),
    ]


async def test_a_graph_that_is_no_graphdef_does_not_stop_the_stream(server, caplog):
    async with Publisher(server.url) as publisher:
        publisher.declare([Name("x")], graph=b"\xff")
        await publisher.publish("x", 1)
        await soon(publisher.flush())
    assert (server.names, server.graphs[-1][1].node[0].name) == (["x"], "x")
    assert "no GraphDef" in caplog.text


@pytest.mark.parametrize("max_bytes", [1, 1500, 10_000])
async def test_a_small_queue_keeps_moving(server, max_bytes):
    async with Publisher(server.url, max_bytes=max_bytes) as publisher:
        await publisher.ready()
        async with asyncio.timeout(60):
            for n in range(100):
                await publisher.publish(str(n), np.zeros(n % 7 * 20))
            await publisher.flush()
    assert server.names == list(map(str, range(100)))


@pytest.mark.parametrize("size", [1, 30_000_000])
async def test_a_refused_tensor_is_counted_and_not_sent_for_ever(server, size):
    server.refuses = lambda value: value.tag == "bad" and GRPCError(Status.INTERNAL, "not that")
    async with Publisher(server.url) as publisher:
        await publisher.publish("bad", np.zeros(size, "u1"))
        with pytest.raises(Undelivered, match=r"1 for .*not that"):
            await soon(publisher.flush())
        await publisher.publish("good", 1)
        await soon(publisher.flush())
    assert (server.names, publisher.counters().sent, publisher.counters().dropped) == (
        ["good"],
        1,
        1,
    )


async def test_a_stream_that_the_server_loses_is_sent_again(server):
    failures = [GRPCError(Status.UNAVAILABLE)]
    server.refuses = lambda value: value.tag == "b" and failures and failures.pop()
    async with Publisher(server.url) as publisher:
        for name in "abc":
            await publisher.publish(name, 1)
        await soon(publisher.flush())
    assert (server.names, publisher.counters().sent) == (["a", "a", "b", "c"], 3)


async def test_an_unanswered_breakpoint_ends_at_the_timeout(server):
    async with Publisher(server.url, break_timeout=0.1) as publisher:
        await tell(server, publisher, x=READ_WRITE)
        assert await soon(publisher.tap("x", 1)) == 1
        await publisher.publish("y", 2)
        await soon(publisher.flush())
    assert server.names == ["x", "y"]


async def test_a_frozen_server_holds_up_one_run_and_fills_no_memory(server):
    options = {"connect_timeout": 0.5, "close_timeout": 0, "max_bytes": 100_000}
    async with Publisher(server.url, **options) as publisher:
        while not publisher.connected:
            with suppress(ConnectTimeout):  # on a busy machine
                await publisher.ready()
        await tell(server, publisher, x=READ_ONLY)
        server.thawed.clear()
        async with asyncio.timeout(60):  # a wait in each run would take 100 s
            for _ in range(200):
                await publisher.begin_run()
                await publisher.tap("x", np.zeros(1000))
        with pytest.raises(FlushTimeout):
            await publisher.flush(0.05)
        assert publisher.counters().queued_bytes < 250_000
        server.thawed.set()
        await soon(publisher.flush())
        assert len(server.names) == publisher.counters().sent == 200 - publisher.counters().dropped


async def test_our_listener_gets_every_value_with_what_tfdbg_has_no_field_for():
    sent = samples.every_kind() | {"odd:name ü": np.arange(1_100_000, dtype="f4")}
    async with Listener(port=0) as listener, listener.subscribe() as events:
        async with Publisher(listener.url, protocol="tfdbg", run="r", rank=3) as publisher:
            publisher.declare([Name("bool", kind="Less", inputs=("a", "b:1"))])
            for step, (name, value) in enumerate(sent.items()):
                await publisher.publish(name, value, step=step, iteration=2, wall_time=12.5)
        got = await take(events, len(sent))
        (name,) = await listener.names("bool")
    assert [(e.name, e.step, samples.fingerprint(e.value)) for e in got] == [
        (name, step, samples.fingerprint(value)) for step, (name, value) in enumerate(sent.items())
    ]
    assert {(e.run, e.rank, e.iteration, e.wall_time) for e in got} == {("r", 3, 2, 12.5)}
    assert (name.kind, name.inputs) == ("Less", ("a", "b:1"))


async def test_our_listener_applies_periods_though_the_job_does_not_wait_for_gates():
    async with Listener(port=0) as listener:
        async with listener.subscribe() as events, Publisher(listener.url, protocol="tfdbg") as pub:
            await listener.watch("*", every=3)
            await listener.watch("a:b", when="max > 7")
            await pub.tap("x", 0)
            pub.step()
            await soon(pub.flush())
            for step in range(1, 9):
                pub.step(step)
                await pub.tap("x", step)
                await pub.tap("a:b", step)
            await pub.publish("x", 9)
        got = [(e.name, e.stats.max, e.missing) for e in await drain(events)]
    summaries = [(name, n, "stats only") for n in (3, 6) for name in ("x", "a:b")]
    assert got == [*summaries, ("a:b", 8, "stats only"), ("x", 9, None)]


async def test_cancelling_a_tap_ends_its_pause():
    async with (
        Listener(port=0) as listener,
        listener.breakpoints("x") as pauses,
        Publisher(listener.url, protocol="tfdbg") as publisher,
    ):
        await publisher.ready()
        tap = asyncio.ensure_future(publisher.tap("x", 1))
        pause = await soon(anext(pauses))
        tap.cancel()
        await soon(pause.wait_ended())
        tap = asyncio.ensure_future(publisher.tap("x", 2))
        pause = await soon(anext(pauses))
        assert pause.event.value == 2 and not tap.done()
        await pause.resume()
        assert await soon(tap) == 2
