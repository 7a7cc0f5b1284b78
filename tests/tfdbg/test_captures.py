"""What TensorFlow really sent, against answers worked out from the inputs."""

import gzip
import hashlib
import json
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from dbgstream import Listener, Name, Note, TensorEvent
from dbgstream._wire.tfdbg import debug_nodes
from dbgstream._wire.tfdbg.decoding import Decoder
from dbgstream._wire.tfdbg.dump import read_dump
from dbgstream._wire.tfdbg.service import READ_ONLY, READ_WRITE
from tests.tfdbg.reference import pb
from tests.tfdbg.scripted import Client, drain, soon

CAPTURES = Path(__file__).parent / "captures"
SCENARIOS = ["basic", "chunked", "dtypes", "gated", "loop", "summary"]


def load(scenario):
    """The expectations, and the messages of each stream."""
    expected = json.loads((CAPTURES / scenario / "expected.json").read_text())
    path = CAPTURES / scenario / expected["file"]
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        streams = [
            [file.read(int.from_bytes(file.read(5))) for _ in range(stream["messages"])]
            for stream in expected["streams"]
        ]
        assert not file.read()
    return expected, streams


def digest(value):
    if value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    return hashlib.sha256(
        b"".join(len(s).to_bytes(8, "little") + s for s in value.flat)
    ).hexdigest()


def check_tensors(events, expected):
    by_key = defaultdict(list)
    for event in events:
        by_key[event.key].append(event)
    assert {key: len(found) for key, found in by_key.items()} == {
        key: wanted["count"] for key, wanted in expected["tensors"].items()
    }
    for key, wanted in expected["tensors"].items():
        for index, event in enumerate(by_key[key]):
            described = [event.dtype, list(event.shape), event.device]
            assert described == [wanted["dtype"], wanted["shape"], wanted["device"]], key
            assert 1.7e9 < event.wall_time < 1.9e9
            if reason := next((r for r in ("uninitialized", "opaque") if r in wanted), None):
                assert (event.value, event.missing) == (None, reason)
            elif "sha256" in wanted:
                assert (digest(event.value), event.value.shape) == (
                    wanted["sha256"][index],
                    event.shape,
                )
            else:
                np.testing.assert_allclose(event.value, np.float64(wanted["values"][index]), 1e-12)


def test_every_capture_is_used_here():
    assert {p.name for p in CAPTURES.iterdir() if p.is_dir()} == {*SCENARIOS, "file_dump"}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_decoding(scenario):
    expected, streams = load(scenario)
    events, gated = [], set()
    for messages, wanted in zip(streams, expected["streams"], strict=True):
        decoder = Decoder()
        items = [item for message in messages for item in decoder.decode(message)]
        assert not decoder.unfinished
        events += [item.event for item in items if not isinstance(item, Note)]
        *graphs, run = (item for item in items if isinstance(item, Note))
        assert run.data == wanted["core_metadata"]
        assert [
            (graph.data["device"], len(graph.blob), len(pb.Graph.FromString(graph.blob).node))
            for graph in graphs
        ] == [(graph["device"], graph["bytes"], graph["nodes"]) for graph in wanted["graphs"]]
        for graph in graphs:
            watched = debug_nodes.watched(graph.blob, "")
            gated |= {f"{n.name}:{n.slot}:{n.op}" for n, is_gated in watched if is_gated}
    check_tensors(events, expected)
    assert sorted(gated) == expected["gated_keys"]


@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_replay_into_a_listener_and_its_recording(scenario, tmp_path):
    expected, streams = load(scenario)
    async with Listener(port=0, record=tmp_path) as listener:
        async with listener.subscribe() as live:
            for messages, wanted in zip(streams, expected["streams"], strict=True):
                client = Client(listener)
                await client.play(*messages)
                assert client.unasked == len(wanted["graphs"]) + 1
        check_tensors(await drain(live), expected)
        check_tensors([event async for event in listener.events()], expected)
        runs = [(note.step, note.data) for note in await listener.notes("run")]
        metadata = [stream["core_metadata"] for stream in expected["streams"]]
        assert runs == [(data["global_step"], data) for data in metadata]
        offered = {f"{n.name}:{n.slot}:{n.op}" for n in await listener.names()}
        assert offered >= {*expected["gated_keys"], *expected["tensors"]}


async def test_rules_give_the_gate_states_of_the_gated_capture():
    _, (closed, opened, last) = load("gated")
    async with Listener(port=0) as listener:
        client = Client(listener)
        await client.play(*closed)
        assert client.table == {}
        assert (await listener.names("dense/sum"))[0].inputs == ("dense/dot", "dense/b")
        await listener.watch("*/dot", mode="values")
        async with listener.breakpoints("o*") as pauses, client.stream():
            await client.ask(opened[0])
            assert client.table == {"dense/dot": READ_ONLY, "out": READ_WRITE}
            await client.send(*opened[1:])
            pause = await soon(anext(pauses))
            assert pause.event.value.tolist() == [[3, 13], [0, 37]]
            await pause.resume()
            assert await client.read()
        assert client.unasked == 0
        await client.play(*last)
        assert client.table == {"dense/dot": READ_ONLY}


def test_the_dump_directory(tmp_path):
    expected = json.loads((CAPTURES / "file_dump/expected.json").read_text())
    with tarfile.open(CAPTURES / "file_dump" / expected["file"]) as archive:
        archive.extractall(tmp_path, filter="data")
    items = list(read_dump(tmp_path / "dump"))
    events = [item for item in items if isinstance(item, TensorEvent)]
    check_tensors(events, expected)
    graph, run = (item for item in items if isinstance(item, Note))
    assert (graph.data["device"], run.data) == (events[0].device, expected["core_metadata"])
    assert {item.name for item in items if isinstance(item, Name)} == {e.name for e in events}
