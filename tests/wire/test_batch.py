"""The hand-written batch codec: against itself, against the generated code, and on damage."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbgstream import Error, Note, ProtocolError, TensorEvent
from dbgstream._wire.messages import parse, v1
from dbgstream._wire.native import batch, calls
from dbgstream._wire.native.batch import Decoder, Encoder, encode_dropped, encode_names
from dbgstream._wire.native.entries import to_entry
from dbgstream._wire.native.ring import Ring, map_ring
from tests.faults import raw
from tests.wire.strategies import counters, events, exactly, items, names, stored_bytes

Form = v1.HeaderForm
some_items = st.lists(items, min_size=1, max_size=5)


def decode_all(messages, decoder=None):
    decoder = decoder or Decoder()
    decoded = [item for message in messages for item in decoder.decode(b"".join(message))[1]]
    assert decoder.is_between_entries
    return decoded


@given(some_items, st.sampled_from([1, 7, 64, batch.PAYLOAD_BYTES]))
def test_items_come_back_bit_for_bit_however_they_are_cut(sent, payload_bytes):
    encoder = Encoder()
    with patch.object(batch, "PAYLOAD_BYTES", payload_bytes):
        messages = [*encoder.encode_items(sent), *encoder.encode_items(sent[::-1])]
    received = decode_all(messages)
    assert list(map(exactly, received)) == list(map(exactly, sent + sent[::-1]))
    values = [item.value for item in received if getattr(item, "value", None) is not None]
    assert not any(value.flags.writeable for value in values)


@pytest.mark.skipif(sys.platform != "linux", reason="the ring needs Linux")
@given(st.lists(st.tuples(events, st.booleans()), min_size=1, max_size=4), st.booleans())
def test_entries_in_the_ring_come_back_whether_or_not_the_peer_maps_it(sent, is_mapped):
    ring, entries = Ring(1 << 16), []
    for event, is_stored in sent:
        *stamp, data, request = to_entry(event)
        fits = event.value is not None and event.value.size and event.dtype != "string"
        entries.append((*stamp, ring.store(event.value) if is_stored and fits else data, request))
    with map_ring(os.getpid(), ring.descriptor, ring.secret) as memory:
        decoder = Decoder(ring=memory if is_mapped else None)
        received = decode_all(Encoder(ring=is_mapped).encode(entries), decoder)
    ring.memory[:] = bytes(len(ring.memory))
    ring.close()
    assert list(map(exactly, received)) == [exactly(event) for event, _ in sent]


def generated(sent):
    """The batch of these items, built with the generated classes alone."""
    message = v1.Batch()
    for item in sent:
        origin = {"run": item.run, "rank": item.rank, "publisher": item.publisher}
        if isinstance(item, Note):
            text = json.dumps(item.data).encode()
            header = v1.Header(item.kind, form=Form.NOTE, **origin)
            data = len(text).to_bytes(4, "little") + text + item.blob
        else:
            form = Form.STATS if item.missing and item.stats else Form.NOTHING
            where = item.name, item.slot, item.op, item.device, item.dtype, list(item.shape)
            header = v1.Header(*where, form if item.missing else Form.VALUE, item.missing or "")
            header, data = replace(header, **origin), stored_bytes(item)
        if header not in message.headers:
            message.headers.append(header)
        iteration = getattr(item, "iteration", None)
        message.header.append(message.headers.index(header))
        message.seq.append(item.seq)
        message.step.append(item.step)
        message.iteration.append(-1 if iteration is None else iteration)
        message.wall_time.append(item.wall_time)
        message.size.append(len(data))
        message.payload += data
    message.requests = list(dict.fromkeys(item.request for item in sent if item.request))
    if message.requests:
        message.request = [[None, *message.requests].index(item.request) for item in sent]
    return message


@given(some_items)
def test_the_generated_code_reads_our_batches_and_we_read_its(sent):
    expected = generated(sent)
    (ours,) = Encoder().encode_items(sent)
    assert parse(v1.Batch, b"".join(ours)) == expected
    assert list(map(exactly, decode_all([[bytes(expected)]]))) == list(map(exactly, sent))


@given(st.lists(names, min_size=1, max_size=4), counters)
def test_names_and_the_count_of_drops_agree_with_the_generated_code(sent, dropped):
    listed = [
        calls.convert(name, v1.Name, shape=[*(name.shape or ())], has_shape=name.shape is not None)
        for name in sent
    ]
    expected, decoder = v1.Batch(names=listed, dropped=dropped), Decoder()
    (ours,) = encode_names(sent)
    assert parse(v1.Batch, b"".join([*ours, *encode_dropped(dropped)])) == expected
    assert decoder.decode(bytes(expected)) == (sent, [])
    assert decoder.dropped == dropped


@given(some_items, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3))
def test_damage_raises_only_our_errors(sent, changes):
    (message,) = Encoder().encode_items(sent)
    data = bytearray(b"".join(message))
    for position, byte in changes:
        data[position % len(data)] = byte
    for end in range(len(data), 0, -17):
        with suppress(Error):
            for item in Decoder().decode(bytes(data[:end]))[1]:
                if isinstance(item, TensorEvent) and item.value is not None:
                    assert item.value.shape == item.shape


def test_no_truncation_of_a_batch_yields_a_tensor():
    event = TensorEvent("x", dtype="int64", shape=(9,), value=np.arange(9))
    (message,) = Encoder().encode_items([event, event])
    data = b"".join(message)
    for end in range(len(data)):
        with suppress(ProtocolError):
            assert Decoder().decode(data[:end]) == ([], [])


def test_fields_of_a_later_version_are_skipped():
    later = bytes(raw.batch()) + b"\xf8\x07\x01" + b"\xfa\x07\x02hi" + b"\xfd\x07abcd"
    assert [event.value for event in decode_all([[later]])] == [0]


TWO = {"header": [0, 0], "step": [0, 0], "iteration": [0, 0], "wall_time": [0, 0], "size": [4, 4]}


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (raw.batch(bytes(5)), "disagrees with shape"),
        (raw.batch(size=[3]), "disagrees with sizes"),
        (raw.batch(header={"shape": [-1]}), "negative size"),
        (raw.batch(header={"form": Form.NOTHING}), "malformed header"),
        (raw.batch(header={"slot": 1 << 31}), "out of range"),
        (raw.batch(step=[0, 0]), "differ in length"),
        (raw.batch(wall_time=[float("nan")]), "not finite"),
        (replace(raw.batch(bytes(8)), seq=[2, 2], **TWO), "do not rise"),
        (replace(raw.batch(), headers=[]), "never sent"),
        (raw.batch(b"\x09\0\0\0{}", {"form": Form.NOTE}), "truncated note"),
        (raw.batch(b"\x02\0\0\0[]", {"form": Form.NOTE}), "not a JSON object"),
    ],
)
def test_a_batch_that_makes_no_sense_is_refused_with_the_reason(message, reason):
    with pytest.raises(ProtocolError, match=reason):
        Decoder(("run", 0, "publisher")).decode(bytes(message))
