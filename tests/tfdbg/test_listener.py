"""A Listener with a scripted tfdbg client: gates, order, bad input and limits."""

import asyncio

import pytest
from grpclib import GRPCError, Status
from grpclib.const import Cardinality

from dbgstream import Listener, Rule
from dbgstream._core import limits
from tests.tfdbg.reference import READ_ONLY, READ_WRITE, graph, metadata, pb, tensor
from tests.tfdbg.scripted import SERVICE, Client, channel_to, drain, soon, take


async def played(listener, *messages):
    async with listener.subscribe() as events:
        await Client(listener).play(*messages)
    return await drain(events)


async def test_interleaved_chunks_are_matched_by_key_and_time(listener):
    def half(name, index, value, time=1e15):
        return tensor(name, [value], [2], chunk=(index, 2), time=time)

    events = await played(
        listener,
        *(half("a", 0, 1), half("b", 1, 4), half("a", 0, 5, 2e15), tensor("c", [7])),
        *(half("a", 1, 6, 2e15), half("a", 1, 2), half("b", 0, 3)),
    )
    got = [(event.name, event.value.tolist()) for event in events]
    assert got == [("c", [7]), ("a", [5, 6]), ("a", [1, 2]), ("b", [3, 4])]


async def test_only_whole_graphs_and_metadata_are_answered(listener):
    data = graph("x").graph_def.split(b"|", 3)[3]
    halves = [b"1,cpu,1|0|2|" + data[:9], b"1,cpu,1|1|2|" + data[9:]]
    client = Client(listener)
    await listener.watch("*")
    await client.play(
        *(pb.Event(file_version="brain.Event:2"), *(pb.Event(graph_def=half) for half in halves)),
        *(
            metadata(),
            tensor("x", [1]),
            b"",
            tensor("x", [2]).SerializeToString() + b"\xf8\x07\x01",
        ),
    )
    assert (client.unasked, client.table) == (2, {"x": READ_ONLY})
    assert (await listener.status()).jobs[0].received == 2


async def test_a_client_without_metadata_hears_of_rules_after_the_half_close(listener):
    client = Client(listener)
    async with listener.breakpoints("x") as pauses:
        await client.play(tensor("x", [1]))
        assert client.table == {"x": READ_WRITE}
        async with client.stream():
            await client.send(tensor("x", [2]))
            await (await soon(anext(pauses))).resume()
            assert await client.read()
    await client.play(tensor("y", [3]))
    assert client.table == {}


async def test_a_new_breakpoint_waits_for_the_end_of_a_real_pause(listener):
    async with listener.breakpoints("x", when="nan") as pauses, Client(listener).stream() as client:
        await client.ask(metadata())
        await listener.watch("y", mode="break")
        await client.ask(tensor("x", [1]))
        assert client.table == {"x": READ_WRITE}
        await client.send(tensor("x", [float("nan")]))
        await (await soon(anext(pauses))).resume()
        assert await client.read()
        assert client.table == {"x": READ_WRITE, "y": READ_WRITE}


async def test_a_pause_ends_when_its_client_goes(listener):
    async with listener.breakpoints("x") as pauses:
        with pytest.raises(InterruptedError):
            async with Client(listener).stream() as client:
                await client.ask(metadata())
                await client.send(tensor("x", [1]))
                pause = await soon(anext(pauses))
                raise InterruptedError
        await soon(pause.wait_ended())


async def test_shut_gates_stop_costing_and_a_sleeper_is_put_right(listener):
    busy, sleeper = Client(listener), Client(listener)
    rule = await listener.watch("*")
    await busy.play(graph("x"), metadata())
    await sleeper.play(metadata())
    await listener.unwatch(rule)
    for _ in range(60):
        busy.changes = 0
        await busy.play(metadata())
    assert (busy.table, busy.changes, sleeper.table) == ({}, 0, {"x": READ_ONLY})
    await sleeper.play(metadata(), tensor("x", [1]))
    await sleeper.play(metadata())
    assert sleeper.table == {}


async def test_silence_after_an_ungated_tensor_does_not_spend_the_next_pause(listener):
    client = Client(listener)
    async with listener.breakpoints("x") as pauses:
        await client.play(graph("slow", "x", gated=False), metadata())
        async with client.stream():
            await client.ask(metadata(1))
            await client.send(tensor("slow", [1]))
            reply = asyncio.ensure_future(client.read())
            assert not (await asyncio.wait([reply], timeout=2.2))[0]
            await client.send(tensor("x", [1]))
            await (await soon(anext(pauses))).resume()
            assert await reply
        assert client.unasked == 0


async def test_an_unreadable_graph_is_answered_and_exact_names_still_open(listener, caplog):
    await listener.watch("x")
    client = Client(listener)
    await client.play(pb.Event(graph_def=b"1,cpu,1|0|1|\x0a\x7f"), metadata())
    assert (client.unasked, client.table) == (2, {"x": READ_ONLY})
    assert "cannot read a graph" in caplog.text


async def test_odd_steps_and_metadata_do_not_reach_the_recording(tmp_path):
    backwards = tensor("x", [1])
    backwards.step = -5
    odd = metadata(3, global_step="soon", grpc_path=None, rank=-1)
    async with Listener(port=0, record=tmp_path) as listener:
        await Client(listener).play(odd, backwards)
        (event,) = await take(listener.events(), 1)
    assert (event.run, event.rank, event.step) == ("tensorflow", 0, 3)


def with_plugin(content):
    event = tensor("x", [1])
    event.summary.value[0].metadata.plugin_data.content = content
    return event


def with_key(key):
    event = tensor("x", [1])
    event.summary.value[0].node_name = key
    return event


FIRST_HALF = tensor("x", [1], [2], chunk=(0, 2))
MALFORMED = {
    "truncated event": [tensor("x", [1]).SerializeToString()[:-3]],
    "wire type": [b"\x28\x01"],
    r"length 4 disagrees with shape \(2,\)": [tensor("x", [1], [2])],
    "length 1 disagrees": [tensor("x", shape=[2], dtype=7, string_val=[b"a"])],
    "length 3 disagrees": [tensor("x", shape=[2], float_val=[1, 2, 3])],
    "negative size": [tensor("x", [1], [-1])],
    "not name:slot:op": [with_key("x:y:z")],
    "not JSON": [with_plugin(b"{")],
    "not a JSON object": [pb.Event(log_message=pb.Log(message="[]"))],
    "wall time nan": [tensor("x", [1], time=float("nan"))],
    "lacks its prefix": [pb.Event(graph_def=b"\x0a\x00")],
    "lack chunks": [FIRST_HALF],
    "chunk 0 of 2 does not fit": [FIRST_HALF, FIRST_HALF],
    "chunk 2 of 2 does not fit": [tensor("x", [1], [2], chunk=(2, 2))],
    "chunk 1 of 3 does not fit": [FIRST_HALF, tensor("x", [1], [2], chunk=(1, 3))],
    "chunk 1 of 2 does not fit": [
        FIRST_HALF,
        tensor("x", shape=[2], dtype=7, string_val=[b"a"], chunk=(1, 2)),
    ],
}
TOO_MUCH = {
    "chunk limit": [tensor("x", [1], chunk=(0, limits.CHUNKS + 1))],
    "unfinished tensors": [
        tensor(str(n), [1], [2], chunk=(0, 2)) for n in range(limits.UNFINISHED_CHUNKED + 1)
    ],
    "tensor size limit": [tensor("x", [1], [1 << 40], chunk=(0, 2))],
    "rank limit": [tensor("x", [1], [1] * 65)],
    "name limit": [tensor("x" * 4097, [1])],
    "unknown field limit": [b"\xf8\x07\x01" * 1001],
    "summary is past the field limit": [pb.Event(summary={"value": [{}] * (limits.FIELDS + 1)})],
    "nesting limit": [pb.Event(log_message=pb.Log(message="[" * 100_000))],
}


@pytest.mark.parametrize("cause", MALFORMED | TOO_MUCH)
async def test_bad_input_ends_its_stream_by_name_and_loses_nothing_else(listener, cause):
    async with listener.subscribe() as events, Client(listener).stream() as bystander:
        with pytest.raises(GRPCError) as raised:
            await Client(listener).play(tensor("before", [1]), *(MALFORMED | TOO_MUCH)[cause])
        await bystander.send(tensor("after", [2]))
    raised.match(cause)
    status = Status.INVALID_ARGUMENT if cause in MALFORMED else Status.RESOURCE_EXHAUSTED
    assert raised.value.status is status
    assert [event.name for event in await drain(events)] == ["before", "after"]


@pytest.mark.parametrize("limit, cause", [("TENSOR_BYTES", "tensor"), ("GRAPH_BYTES", "graph")])
async def test_unfinished_chunks_are_bounded_in_bytes(listener, monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 2500)
    chunks = [pb.Event(graph_def=b"1,cpu,1|%d|9|" % n + bytes(1000)) for n in range(3)]
    with pytest.raises(GRPCError, match=f"{cause} size limit 2500"):
        await Client(listener).play(*chunks)


@pytest.mark.parametrize("method", ["SendTracebacks", "SendSourceFiles"])
async def test_unary_calls_are_answered_unless_they_are_malformed(listener, method):
    async def call(message):
        kinds = Cardinality.UNARY_UNARY, None, pb.Reply
        async with channel.request(SERVICE + method, *kinds) as stream:
            await stream.send_message(message, end=True)
            return await stream.recv_message()

    with channel_to(listener) as channel:
        with pytest.raises(GRPCError, match="truncated"):
            await call(b"\x0a\x7f")
        assert await call(b"") == pb.Reply()


async def test_rules_for_another_run_open_nothing():
    rules = [Rule("x", run="other"), Rule("y", run="tensorflow"), Rule("z", slot=1, rank=3)]
    async with Listener(port=0, rules=rules) as listener:
        client = Client(listener)
        await client.play(graph("x", "y", "z"), metadata())
    assert client.table == {"y": READ_ONLY}
