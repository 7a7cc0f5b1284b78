"""Fuzz our parsers: `python -m scripts.fuzz TARGET -max_total_time=60`, with atheris installed.

Bad input may raise `dbgstream.Error` and nothing else. Whatever a listener accepts, it must be
able to pass on to a client and to record. Keep each finding as a test in tests/wire.
"""

import atexit
import itertools
import sys
import tempfile
import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(["dbgstream"]) if __name__ == "__main__" else nullcontext():
    import numpy as np

    from dbgstream import Error, Name, Note, Recording, Rule, TensorEvent
    from dbgstream._core import arrays
    from dbgstream._core.conditions import Condition
    from dbgstream._core.rules import rule_fields
    from dbgstream._core.stats import summarize
    from dbgstream._listen.control_messages import read_query
    from dbgstream._query.values import parse_constant, parse_index
    from dbgstream._store import Recorder
    from dbgstream._store.eviction import FEWEST_BYTES
    from dbgstream._wire.addresses import parse_url
    from dbgstream._wire.grpc.frames import Joiner, data_head
    from dbgstream._wire.messages import parse, v1
    from dbgstream._wire.native import batch, calls
    from dbgstream._wire.tfdbg import debug_nodes
    from dbgstream._wire.tfdbg.decoding import Decoder
    from dbgstream._wire.tfdbg.encoding import encode_graph, encode_metadata, encode_tensor
    from dbgstream._wire.tfdbg.metadata import core_metadata
    from dbgstream._wire.tfdbg.service import READ_ONLY, decode_reply, encode_reply
    from dbgstream.graph import Graph, ops
    from dbgstream.graph.formats._graphdef_reader import read_graph

# Parts the messages of one stream.
NEXT = b"\xf0NEXT"
_publishers = itertools.count()


@cache
def scratch():
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    return Path(directory.name)


@cache
def recording():
    writer = Recorder(scratch() / "recording", 8 * FEWEST_BYTES, durable=False)
    reader = Recording(scratch() / "recording")
    atexit.register(writer.close)
    atexit.register(reader.close)
    return writer, reader


def pass_on(names, items):
    decoder = batch.Decoder()
    for message in [*batch.encode_names(names), *batch.Encoder().encode_items(items)]:
        decoder.decode(b"".join(message))
    if names or items:
        writer, reader = recording()
        writer.write([*names, *items])
        if items and isinstance(items[-1], TensorEvent):
            (event,) = reader.events(reverse=True, limit=1)
            assert (event.name, event.step) == (items[-1].name, items[-1].step)


def batches(data):
    decoder, accepted = batch.Decoder(("run", 0, str(next(_publishers)))), []
    with suppress(Error):
        for message in data.split(NEXT):
            accepted.append(decoder.decode(message))
    for names, items in accepted:
        pass_on(names, items)


def events(data):
    decoder, accepted = Decoder(), []
    with suppress(Error):
        decode_reply(data)
    with suppress(Error):
        for message in data.split(NEXT):
            accepted += decoder.decode(message)
    pass_on([], [item if isinstance(item, Note) else item.event for item in accepted])


def frames(data):
    def said(stream):
        while len(stream) >= (end := 9 + int.from_bytes(stream[:3])):
            kind, body, stream = stream[3:9], stream[9:end], stream[end:]
            yield from [(kind, body)] if any(kind[:2]) else [(kind, byte) for byte in body]

    joiner, reads = Joiner(server=False), data.split(NEXT)
    joined = b"".join(joiner.join(memoryview(read)) for read in reads)
    assert list(said(joined)) == list(said(b"".join(reads)))


def graphs(data):
    names = []
    with suppress(Error):
        names = [name for name, _ in debug_nodes.watched(data, "")]
    pass_on(names, [])
    with suppress(Error):
        read_graph(Graph(), data)


def requests(data):
    with suppress(Error):
        read_query(parse(v1.Query, data))
    with suppress(Error):
        bytes(calls.rule_message(Rule(**rule_fields(parse(v1.Rule, data)))))
    for kind in (v1.FromJob, v1.ToJob, v1.Subscription, v1.ResumeRequest, v1.Status):
        with suppress(Error):
            bytes(parse(kind, data))


def texts(data):
    text = data.decode(errors="surrogateescape")
    for read, write in [(Condition.parse, str), (parse_url, lambda address: address.url)]:
        try:
            found = read(text)
        except Error:
            continue
        assert read(write(found)) == found
    with suppress(Error):
        parse_index(text)
    for dtype in ("float32", "int8", "bool", "complex64"):
        with suppress(Error):
            parse_constant(text, dtype)


def sample_items():
    numbers = np.float32([[1, np.nan], [3, 4]])
    yield TensorEvent("a/b", 1, dtype="float32", shape=(2, 2), value=numbers, iteration=3, seq=1)
    yield TensorEvent(
        "s", dtype="string", shape=(2,), value=arrays.strings([b"a", b""], (2,)), seq=2
    )
    summary = {"missing": "stats only", "stats": summarize(numbers)}
    yield TensorEvent("t", dtype="float32", shape=(4,), seq=3, **summary)
    yield TensorEvent("u", dtype="int8", shape=(1,), missing="uninitialized", seq=4)
    yield Note("gap", {"dropped": 2, "text": ["a", {}]}, b"blob", seq=5)


def seed_batches():
    name = Name("n", 1, dtype="int8", shape=(-1, 2), kind="Add", inputs=("a", "^b"))
    yield from map(b"".join, batch.encode_names([name]))
    for items in [*([item] for item in sample_items()), list(sample_items())]:
        yield from map(b"".join, batch.Encoder().encode_items(items))
    (whole,) = batch.Encoder().encode_items([next(sample_items())])
    first = replace(parse(v1.Batch, b"".join(whole)), payload=bytes(6))
    yield bytes(first) + NEXT + bytes(v1.Batch(payload=bytes(10)))


def seed_events():
    for event in itertools.islice(sample_items(), 2):
        (message,) = map(b"".join, encode_tensor(event, 5, {}))
        yield message
        first = message.replace(b'"numChunks": 1', b'"numChunks": 2')
        yield first + NEXT + first.replace(b'"chunkIndex": 0', b'"chunkIndex": 1')
    yield from map(b"".join, encode_graph(b"graph", "/cpu:0", 5))
    yield b"".join(encode_metadata(core_metadata(1, {}), 5))
    yield encode_reply([(READ_ONLY, ("a", 0, "DebugIdentity"))])


def seed_frames():
    frame = data_head(2, 1) + b"ab"
    yield 3 * frame + frame[:5] + NEXT + frame[5:] + 2 * frame + data_head(0, 3)


def seed_graphs():
    graph = Graph()
    start = graph.placeholder("i", "int32")
    ops.while_loop(lambda i: ops.less(i, 10), lambda i: [ops.add(i, 1)], [start])
    graph.save(scratch() / "graph.pb")
    yield (data := (scratch() / "graph.pb").read_bytes())
    yield debug_nodes.with_gates(data, [Name("i")])


def seed_requests():
    rule = v1.Rule(1, "a*", "break", "max > 1", 2, 0, "op", "run", 3)
    query = v1.Query("*", "a", step_start=0, step_stop=9, step_stride=2, limit=1)
    hello = v1.FromJob(v1.Hello(1, "id", "run", 0, "host", 1, 3, b"secret"), 1, 2, 3)
    return map(bytes, [rule, query, hello, v1.ToJob(added=[rule], removed=[1, 300])])


def seed_texts():
    urls = ["grpc://[::1]:80/path", "unix:///a%20b", "file://localhost/x", "~/s", "host:1"]
    return map(str.encode, [*urls, "absmax > 1e4", "non-finite", "[1:2, ..., -1]", "[[1.5, nan]]"])


TARGETS = {
    "batches": (batches, seed_batches),
    "events": (events, seed_events),
    "frames": (frames, seed_frames),
    "graphs": (graphs, seed_graphs),
    "requests": (requests, seed_requests),
    "texts": (texts, seed_texts),
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"name a target: {', '.join(TARGETS)}")
    target, seeds = TARGETS[sys.argv[1]]
    corpus = scratch() / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed)
    warnings.simplefilter("error")
    atheris.Setup([sys.argv[0], "-timeout=5", "-max_len=4096", *sys.argv[2:], str(corpus)], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
