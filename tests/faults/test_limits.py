"""Input past a limit is refused by name, under a cap on memory, while another job carries on."""

import asyncio
import json
import os
import re
import resource
import socket
import struct
from contextlib import ExitStack
from pathlib import Path

import h2.connection
import h2.events
import numpy as np
import pytest

from dbgstream import (
    Client,
    Error,
    InvalidArgument,
    Lagged,
    LimitExceeded,
    Listener,
    Name,
    Publisher,
    Rule,
)
from dbgstream._core import limits
from dbgstream._wire import proto
from dbgstream._wire.addresses import parse_url
from dbgstream._wire.grpc import server
from dbgstream._wire.messages import v1
from dbgstream._wire.native import calls
from tests.faults.accounting import (
    DEADLINE,
    MEDIUM,
    eventually,
    intact_numbers,
    no_leaks,
    numbered,
    take,
    tap_numbers,
)
from tests.faults.processes import TOKEN, linux_only, listener_process
from tests.faults.raw import batch, call, dial, raw_job

LONG = "n" * (limits.NAME_BYTES + 1)
STATS, NOTE = v1.HeaderForm.STATS, v1.HeaderForm.NOTE


def note(text):
    return batch(struct.pack("<I", len(text)) + text, {"form": NOTE, "dtype": ""})


def claim(shape, size):
    """The first piece of a tensor that never comes."""
    return batch(b"\0", {"shape": shape, "dtype": "uint8"}, size=[size])


def many_entries(count):
    widths = {4: 4, 5: 8, 6: 8, 7: 8, 8: 8, 9: 8}
    columns = {field: bytes(width * count) for field, width in widths.items()}
    columns[5] = np.arange(1, count + 1).tobytes()
    header = bytes(v1.Header("x", dtype="uint8", shape=[0]))
    return proto.blob(2, header) + b"".join(map(proto.blob, columns, columns.values()))


def refused_batches():
    yield batch(header={"name": LONG}), "name limit"
    yield v1.Batch(names=[v1.Name("x", inputs=[LONG])]), "name limit"
    yield batch(header={"shape": [1] * 65}), "tensor rank limit"
    yield claim([1 << 62, 1 << 62], 1), "tensor size limit"
    yield claim([limits.TENSOR_BYTES + 1], limits.TENSOR_BYTES + 1), "tensor size limit"
    yield claim([limits.TENSOR_BYTES], limits.TENSOR_BYTES), "truncated tensor"
    yield batch(header={"shape": [1 << 40], "dtype": "string"}), "disagrees with shape"
    yield batch(b"", ring_offset=[0], size=[4]), "outside the shared ring"
    yield note(b'{"a":' + b"[" * 32 + b"]" * 32 + b"}"), "nesting limit"
    yield note(b"[" * 1_000_000), "nesting limit"
    yield note(b" " * limits.NOTE_BYTES + b"{}"), "note limit"
    yield batch(b"\xff" * 80, {"form": STATS, "missing": "stats only"}), "impossible"
    yield b"\xf8\x07\x00" * 1_000_000, "unknown field limit"
    yield b"\x12\x00" * (limits.HEADERS + 1), "header limit"
    yield b"\x1a\x00" * 20_000_000, "field limit"
    yield proto.blob(3, b"\x5a\x00" * 20_000_000), "field limit"
    yield many_entries(1_400_000), "field limit"


def refused_calls():
    hello, watch = calls.INGEST + "Attach", calls.CONTROL + "Watch"
    yield hello, v1.FromJob(v1.Hello(1, "id", run=LONG)), "name limit"
    yield hello, bytes(limits.CONTROL_MESSAGE_BYTES + 1), "message size limit"
    yield hello, b"\x78\x00" * 1_000_000, "unknown field limit"
    yield hello, b"\x10\x00" * 2_000_000, "field limit"
    yield watch, v1.Rule(pattern=LONG, mode="stats"), "name limit"
    yield watch, b"\x5a\x00" * 2_000_000, "field limit"
    yield calls.INGEST + "Pause", proto.blob(2, bytes(4_000_000)), "field limit"


async def answer_to_a_prefix(url, method, size):
    """Through h2 itself, since our own calls cannot lie about a length."""
    reader, writer = await asyncio.open_connection("127.0.0.1", parse_url(url).port)
    client = h2.connection.H2Connection()
    client.initiate_connection()
    where = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": method}
    client.send_headers(1, list(where.items()))
    client.send_data(1, struct.pack(">?I", False, size))
    writer.write(client.data_to_send())
    try:
        while data := await asyncio.wait_for(reader.read(1 << 16), DEADLINE):
            for event in client.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    return dict(event.headers)
    finally:
        writer.close()


@linux_only
async def test_a_listener_with_little_memory_refuses_each_by_name_and_carries_on(tmp_path):
    async with (
        listener_process(record=tmp_path, spare_memory=768 << 20) as process,
        Client(process.url, token=TOKEN) as client,
        client.subscribe() as events,
        Publisher(process.url) as bystander,
        raw_job(process.url, TOKEN) as job,
    ):
        cases = [(calls.INGEST + "Publish", *case) for case in refused_batches()]
        for number, (method, message, reason) in enumerate([*cases, *refused_calls()]):
            with pytest.raises(Error, match=reason):
                await call(job.connection, method, message, headers=job.ticket)
            await bystander.publish("x", numbered(number), iteration=number)
            assert intact_numbers(await take(events, 1)) == [number]
        for method in (calls.INGEST + "Attach", "/tensorflow.EventListener/SendEvents"):
            answer = await answer_to_a_prefix(process.url, method, (1 << 32) - 1)
            assert answer[b"grpc-status"] == b"8"
            assert b"message size limit" in answer[b"grpc-message"]
        await job.call("Publish", batch())
        assert (await take(events, 1))[0].run == "raw"
        await bystander.flush()
        process.nudge()
        assert await process.exit() == ""


async def test_what_is_just_within_the_limits_arrives_whole(listener, events, tmp_path):
    name, graph = "é" * (limits.NAME_BYTES // 2), os.urandom(7 << 20)
    deep = json.loads('{"a":' * limits.NESTING + "1" + "}" * limits.NESTING)
    large = numbered(0, limits.MESSAGE_BYTES // 4 + 1)
    async with Listener(0, history=1 << 28) as keeper, keeper.subscribe() as kept:
        async with Publisher([listener.url, keeper.url], shared_memory=False) as publisher:
            await publisher.ready()
            publisher.declare([Name(name)], graph=graph)
            publisher.note("deep", deep)
            await publisher.publish(name, np.zeros((1,) * limits.TENSOR_RANK))
            await publisher.publish("large", large, iteration=0)
            await publisher.flush()
        for first, second in [await take(events, 2), await take(kept, 2)]:
            assert (first.name, first.value.ndim) == (name, limits.TENSOR_RANK)
            assert np.array_equal(second.value, large)
        assert [(note.blob, note.data) for note in await keeper.notes()] == [
            (graph, {"device": ""}),
            (b"", deep),
        ]


async def test_past_a_limit_publish_raises_and_tap_counts_a_drop(listener, caplog):
    huge = np.broadcast_to(np.uint8(0), (limits.TENSOR_BYTES + 1,))
    async with Publisher(listener.url) as publisher:
        for name, value, reason in [(LONG, 1.0, "name limit"), ("x", huge, "tensor size limit")]:
            with pytest.raises(LimitExceeded, match=reason):
                await publisher.publish(name, value)
            assert await publisher.tap(name, value) is value
            assert reason in caplog.text
        publisher.note("big", {"text": " " * limits.NOTE_BYTES})
        assert "note limit" in caplog.text
        await publisher.publish("x", 1.0)
    assert (publisher.counters().sent, publisher.counters().dropped) == (1, 2)


async def test_the_rule_limit():
    rules = [Rule(f"rule{number}") for number in range(limits.RULES)]
    async with (
        Listener(0, rules=rules) as listener,
        Client(listener.url, token=listener.token, connect_timeout=DEADLINE) as client,
    ):
        with pytest.raises(LimitExceeded, match="rule limit"):
            await client.watch("x")
        with pytest.raises(LimitExceeded, match="rule limit"):
            await client.breakpoints("x").__aenter__()
        await client.unwatch(1)
        await client.watch("x")
        async with Publisher(listener.url) as publisher:
            await publisher.ready()
            assert list(map(publisher.is_open, ["rule0", "rule9999", "x"])) == [False, True, True]


async def test_the_stream_limit(listener, events, monkeypatch):
    monkeypatch.setattr(limits, "STREAMS", 50)
    attach = calls.INGEST + "Attach"
    async with Publisher(listener.url) as publisher:
        await publisher.publish("x", numbered(0), iteration=0)
        await publisher.flush()
        with await dial(listener.url) as hog, ExitStack() as running:
            streams = [running.enter_context(hog.open(attach)) for _ in range(limits.STREAMS - 1)]
            with pytest.raises(LimitExceeded, match="stream limit"):
                await streams[-1].receive()
            await tap_numbers(publisher, [1])
            assert intact_numbers(await take(events, 2)) == [0, 1]
    async with Publisher(listener.url) as publisher:
        await publisher.ready()


async def test_names_past_the_limit_work_but_are_not_listed(listener, events, monkeypatch, caplog):
    monkeypatch.setattr(limits, "NAMES", 10)
    async with Publisher(listener.url) as first, Publisher(listener.url) as second:
        for publisher in (first, second):
            for number in range(15):
                await publisher.publish(f"x{number}", number, gated=True)
            await publisher.flush()
        assert [event.value for event in await take(events, 30)] == [*range(15)] * 2
        assert len(await listener.names()) == 10
        (notice,) = [text for job in (await listener.status()).jobs for text in job.notices]
        assert "not listed" in notice
    assert "not listed" in caplog.text


async def test_a_stream_outlives_its_table_of_headers(listener, events, monkeypatch):
    monkeypatch.setattr(limits, "HEADERS", 10)
    async with Publisher(listener.url) as publisher:
        for number in range(50):
            await publisher.publish("x", numbered(number, number), iteration=number)
            await publisher.flush()
    assert [event.shape for event in await take(events, 50)] == [(size,) for size in range(50)]


@pytest.mark.parametrize("on_full", ["raise", "drop"])
async def test_a_remote_subscriber_that_does_not_read_holds_up_nobody(listener, on_full):
    async with (
        Client(listener.url, token=listener.token) as client,
        client.subscribe(max_bytes=1 << 20, on_full=on_full) as events,
    ):
        async with Publisher(listener.url) as publisher:
            for number in range(300):
                await publisher.publish("x", numbered(number, MEDIUM), iteration=number)
        if on_full == "raise":
            with pytest.raises(Lagged):
                await take(events, 300)
        else:
            await eventually(lambda: events.dropped + len(events._events) == 300)
            assert len(intact_numbers(await take(events, 300 - events.dropped))) <= 13


async def test_peers_that_say_nothing_or_nonsense_are_sent_away(listener, monkeypatch, caplog):
    monkeypatch.setattr(server, "_GREETING_SECONDS", 0.05)
    async with no_leaks():
        for words in (b"", b"PRI * HT", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"):
            reader, writer = await asyncio.open_connection("127.0.0.1", listener.port)
            writer.write(words)
            await asyncio.wait_for(reader.read(), DEADLINE)
            writer.close()
    assert caplog.text == ""


@linux_only
async def test_a_listener_out_of_descriptors_says_so_briefly_and_recovers():
    async with listener_process() as process, Publisher(process.url) as publisher:
        await publisher.ready()
        await publisher.publish("x", 0)
        await publisher.flush()
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (32, 32))
        with ExitStack() as crowd:
            where = "127.0.0.1", parse_url(process.url).port
            for _ in range(40):
                crowd.enter_context(socket.create_connection(where))
            await eventually(lambda: len(os.listdir(f"/proc/{process.pid}/fd")) == 32)
            await publisher.publish("x", 1)
            await publisher.flush()
        async with Client(process.url, token=TOKEN, connect_timeout=DEADLINE) as client:
            assert (await client.status()).jobs[0].received == 2
        process.nudge()
        lines = (await process.exit()).splitlines()
    assert set(lines) == {"dbgstream: cannot take more connections for now: Too many open files"}
    assert len(lines) < DEADLINE


@pytest.mark.parametrize("host", ["", "a" * 5000])
def test_an_impossible_host_is_refused_before_anything_is_bound(host):
    with pytest.raises((InvalidArgument, LimitExceeded)):
        Listener(0, host)


def test_the_page_of_limits_states_each_with_its_value():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    units = {"": 1, "KiB": limits.KIB, "MiB": limits.MIB, "GiB": limits.GIB}
    rows = re.findall(r"^\|[^|]+\| ([\d,]+) ?(\w*) \| `([A-Z_]+)` \|$", page, re.MULTILINE)
    stated = {name: int(number.replace(",", "")) * units[unit] for number, unit, name in rows}
    constants = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert stated == {name: constants[name] for name in constants.keys() - {"KIB", "MIB", "GIB"}}
