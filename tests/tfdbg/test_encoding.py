"""The hand-written encoding, against Google's protobuf and the generated messages."""

import json
import math
from unittest import mock

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from dbgstream import Error, Name, TensorEvent
from dbgstream._wire.messages import parse, tf
from dbgstream._wire.tfdbg import debug_nodes, encoding
from dbgstream._wire.tfdbg.decoding import Decoder
from dbgstream._wire.tfdbg.encoding import CHUNK_BYTES, encode_graph, encode_tensor
from dbgstream._wire.tfdbg.service import decode_reply, encode_reply
from tests.tfdbg import reference, samples
from tests.tfdbg.reference import pb

CODES = {"float32": 1, "int16": 5, "string": 7, "int64": 9, "bfloat16": 14, "complex128": 18}
texts = st.text(max_size=12) | st.sampled_from(["a:1:b", "x" * 200, "a|b,c"])
indexes = st.integers(0, 10**9 - 1)
times = st.integers(0, 1 << 53)
shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)


@st.composite
def events(draw):
    dtype, shape = draw(st.sampled_from(sorted(CODES))), draw(shapes)
    count = math.prod(shape)
    if dtype == "string":
        value = np.empty(count, object)
        value[:] = draw(st.lists(st.binary(max_size=20), min_size=count, max_size=count))
    else:
        size = count * samples.storage(dtype).itemsize
        value = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), samples.storage(dtype))
    return TensorEvent(
        *(draw(texts), draw(indexes), draw(st.from_regex(r"[A-Za-z]*", fullmatch=True))),
        *(draw(texts), dtype, shape),
        step=draw(st.integers(0, (1 << 62) - 1)),
        iteration=draw(st.none() | indexes),
        value=value.reshape(shape),
    )


def encoded(event, time=0, chunk_bytes=CHUNK_BYTES):
    with mock.patch.object(encoding, "CHUNK_BYTES", chunk_bytes):
        return [b"".join(parts) for parts in encode_tensor(event, time, {})]


def decoded(*messages):
    decoder = Decoder()
    data = (m if isinstance(m, bytes) else m.SerializeToString() for m in messages)
    return [getattr(item, "event", item) for message in data for item in decoder.decode(message)]


def described(event):
    where = event.key, event.device, event.dtype, event.shape, event.step, event.iteration
    return where, samples.fingerprint(event.value)


@pytest.mark.parametrize("read", [pb.Event.FromString, lambda data: parse(tf.Event, data)])
@given(events(), times, st.integers(20, 300))
def test_other_parsers_read_our_tensors(read, event, time, chunk_bytes):
    chunks, content, strings = encoded(event, time, chunk_bytes), b"", []
    for index, message in enumerate(map(read, chunks)):
        (value,) = message.summary.value
        assert (message.wall_time, message.step) == (time, event.step)
        assert (value.tag, value.node_name) == (event.name, event.key)
        assert value.tensor.dtype == CODES[event.dtype]
        assert tuple(dim.size for dim in value.tensor.tensor_shape.dim) == event.shape
        assert value.metadata.plugin_data.plugin_name == "debugger"
        where = {"device": event.device, "outputSlot": event.slot}
        where |= {"numChunks": len(chunks), "chunkIndex": index}
        assert json.loads(value.metadata.plugin_data.content).items() >= where.items()
        assert (
            len(value.tensor.tensor_content) + sum(map(len, value.tensor.string_val)) <= chunk_bytes
        )
        content += value.tensor.tensor_content
        strings += value.tensor.string_val
    is_text = event.dtype == "string"
    assert (content, strings) == (
        (b"", [*event.value.flat]) if is_text else (event.value.tobytes(), [])
    )


@pytest.mark.parametrize(
    "rewrite", [lambda data: pb.Event.FromString(data), lambda data: bytes(parse(tf.Event, data))]
)
@given(st.lists(events(), min_size=1, max_size=3), st.integers(20, 300), st.randoms())
def test_we_read_their_tensors_with_chunks_in_any_order(rewrite, sent, chunk_bytes, random):
    chunks = [rewrite(c) for time, e in enumerate(sent) for c in encoded(e, time, chunk_bytes)]
    random.shuffle(chunks)
    got = sorted(decoded(*chunks), key=lambda event: event.wall_time)
    assert list(map(described, got)) == list(map(described, sent))


@pytest.mark.parametrize("size, chunks", [(4_096_000, 1), (4_096_001, 2)])
def test_the_chunk_size_is_tensorflows(size, chunks):
    event = TensorEvent("x", dtype="uint8", shape=(size,), value=np.zeros(size, "u1"))
    assert len(encoded(event)) == chunks
    assert len(list(encode_graph(bytes(size), "cpu", 1))) == chunks


@given(st.binary(min_size=1, max_size=200), texts, times, st.integers(1, 300))
def test_graphs(graph, device, time, chunk_bytes):
    with mock.patch.object(encoding, "CHUNK_BYTES", chunk_bytes):
        messages = [b"".join(parts) for parts in encode_graph(graph, device, time)]
    fields = [pb.Event.FromString(message).graph_def.split(b"|", 3) for message in messages]
    assert b"".join(piece for *_, piece in fields) == graph
    assert [(int(label.split(b",")[2]), int(i), int(n)) for label, i, n, _ in fields] == [
        (time, index, len(fields)) for index in range(len(fields))
    ]
    (note,) = decoded(*reversed(messages))
    assert (note.blob, note.data["device"]) == (graph, device.replace("|", "_").replace(",", "_"))


@given(st.lists(st.tuples(st.integers(0, 5), st.tuples(texts, indexes, texts))))
def test_replies(changes):
    ours = encode_reply(changes)
    theirs = pb.Reply.FromString(ours)
    for read in (theirs.changes, parse(tf.EventReply, ours).debug_op_state_changes):
        assert [(c.state, (c.node_name, c.output_slot, c.debug_op)) for c in read] == changes
    theirs.tensor.dtype = 1
    assert decode_reply(theirs.SerializeToString()) == changes


@given(st.lists(st.builds(Name, texts, indexes, kind=texts), unique_by=lambda name: name.name))
def test_debug_nodes_name_every_key_that_tensorflow_can_parse(names):
    graph = debug_nodes.with_gates(b"", names)
    parsable = [name for name in names if ":" not in name.name]
    assert debug_nodes.watched(graph, "") == [(name, True) for name in parsable]
    gated = [n.name for n in pb.Graph.FromString(graph).node if n.attr and n.attr[0].value.b]
    assert gated == [f"__dbg_{name.name}:{name.slot}_0_DebugIdentity" for name in parsable]


def test_a_name_at_the_limit_travels():
    event = TensorEvent("n" * 4096, dtype="int64", value=np.array(1))
    assert decoded(*encoded(event))[0].name == event.name


@pytest.mark.parametrize(
    "dtype, fields, expected",
    [
        (1, {"float_val": [1.5, -2]}, np.float32([1.5, -2, -2])),
        (6, {"int_val": [-3]}, np.int8([-3, -3, -3])),
        (9, {"int64_val": [1, -(1 << 62), 3]}, np.int64([1, -(1 << 62), 3])),
        (10, {"bool_val": [True, False]}, np.array([True, False, False])),
        (18, {"dcomplex_val": [1, 2]}, np.full(3, 1 + 2j)),
        (19, {"half_val": [0x3C00]}, np.ones(3, "f2")),
    ],
)
def test_values_that_other_clients_list_in_typed_fields(dtype, fields, expected):
    (event,) = decoded(reference.tensor("x", shape=[3], dtype=dtype, **fields))
    np.testing.assert_array_equal(event.value, expected, strict=True)
    assert not event.value.flags.writeable


@pytest.mark.parametrize(
    "message, missing",
    [
        (reference.tensor("x", shape=[1 << 30], float_val=[1]), "more than 65536 values"),
        (reference.tensor("x", b"\1a", [1], dtype=7), "wrong field"),
        (reference.tensor("x", shape=[1], string_val=[b"a"]), "wrong field"),
        (reference.tensor("x", b"a", [1], dtype=77), "TensorFlow dtype 77"),
        (reference.tensor("x", shape=[2], dtype=101), "uninitialized"),
    ],
)
def test_a_tensor_without_a_value_says_why(message, missing):
    (event,) = decoded(message)
    assert event.value is None and missing in event.missing


WHOLE = [
    message.SerializeToString()
    for message in (
        reference.tensor("x", [1, 2]),
        reference.tensor("x", [1, 2], [4], chunk=(1, 2)),
        reference.tensor("x", shape=[2], dtype=7, string_val=[b"a", b"bc"]),
        reference.tensor("x", shape=[2], dtype=3, int_val=[1, -1]),
        reference.metadata(),
        reference.graph("x"),
    )
]


@pytest.mark.parametrize("message", WHOLE, ids=range(len(WHOLE)))
def test_a_cut_message_is_refused_wherever_googles_parser_refuses_it(message):
    for size in range(len(message)):
        try:
            pb.Event.FromString(message[:size])
        except DecodeError:
            with pytest.raises(Error, match="truncated"):
                decoded(message[:size])
        else:
            assert decoded(message[:size]) == []


@settings(max_examples=1500)
@given(st.sampled_from(WHOLE), st.lists(st.tuples(indexes, st.integers(0, 255)), max_size=3))
def test_damaged_messages_raise_our_errors_or_read_as_google_reads_them(message, damage):
    data = bytearray(message)
    for position, byte in damage:
        data[position % len(data)] = byte
    try:
        items = decoded(bytes(data))
        for item in items:
            debug_nodes.watched(getattr(item, "blob", b""), "")
        theirs = pb.Event.FromString(bytes(data))
    except (Error, DecodeError):  # Google also checks the fields that we skip
        return
    for event, value in zip(items, theirs.summary.value, strict=False):
        assert event.name == value.node_name.rsplit(":", 2)[0]
        if value.tensor.tensor_content and event.value is not None:
            assert event.value.tobytes() == value.tensor.tensor_content
