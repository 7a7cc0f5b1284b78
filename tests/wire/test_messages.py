"""Our reading of protobuf's wire format, against Google's, and the checks around betterproto."""

import warnings

import pytest
from google.protobuf import empty_pb2, message, unknown_fields
from hypothesis import given
from hypothesis import strategies as st

from dbgstream import LimitExceeded, ProtocolError
from dbgstream._core import limits
from dbgstream._wire import proto
from dbgstream._wire.messages import parse, tf, v1
from dbgstream._wire.native.entries import json_object, pack_note

numbers = st.integers(1, (1 << 29) - 1)
values = st.integers(-(1 << 63), (1 << 63) - 1) | st.binary(max_size=200)


def encode(fields):
    return b"".join(
        proto.blob(number, value) if isinstance(value, bytes) else proto.integer(number, value)
        for number, value in fields.items()
    )


def by_google(data):
    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
    return {field.field_number: field.data for field in found}


@given(st.dictionaries(numbers, values, max_size=5))
def test_google_reads_what_we_write_and_refuses_the_same_truncations(fields):
    data = encode(fields)
    layout = {n: proto.BYTES if isinstance(v, bytes) else proto.VARINT for n, v in fields.items()}
    unsigned = {n: v if isinstance(v, bytes) else v % (1 << 64) for n, v in fields.items()}
    assert proto.read(data, layout, "message") == by_google(data) == unsigned
    assert all(proto.signed(unsigned[n]) == v for n, v in fields.items() if isinstance(v, int))
    for end in range(len(data)):
        try:
            expected = by_google(data[:end])
        except message.DecodeError:
            with pytest.raises(ProtocolError, match="truncated"):
                proto.read(data[:end], layout, "message")
        else:
            assert proto.read(data[:end], layout, "message") == expected


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x0a\x05ab", "truncated"),
        (b"\x08\x01", "wire type"),  # a number where the hello belongs
        (b"\x0a\x03\x12\x01\xff", "malformed"),  # not UTF-8
        (b"\x00\x00", "field 0"),
        (b"\x7b\x7c", "wire type"),  # a group
        (b"\x10" + b"\xff" * 11, "longer than 10 bytes"),
    ],
)
def test_what_betterproto_would_misread_is_refused(data, reason):
    with pytest.raises(ProtocolError, match=reason):
        parse(v1.FromJob, data)


def test_the_limits_are_exact():
    unknown = b"\x78\x00" * limits.UNKNOWN_FIELDS
    assert parse(v1.RuleId, unknown + b"\x08\x07").id == 7
    assert proto.read(unknown, {}, "message") == {}
    with pytest.raises(LimitExceeded, match="unknown field limit"):
        parse(v1.RuleId, unknown + b"\x78\x00")
    with pytest.raises(LimitExceeded, match="unknown field limit"):
        proto.read(unknown + b"\x78\x00", {}, "message")
    assert proto.read(b"\x0a\x00" * 3, {1: proto.MANY}, "message", 3) == {1: [b""] * 3}
    with pytest.raises(LimitExceeded, match="field limit 3"):
        proto.read(b"\x0a\x00" * 4, {1: proto.MANY}, "message", 3)


def test_fields_count_towards_one_limit_however_they_are_nested():
    rule = proto.blob(2, b"\x08\x00" * 1000)
    with pytest.raises(LimitExceeded, match="field limit"):
        parse(v1.ToJob, rule * (limits.FIELDS // 1000 + 1))


def test_nested_messages_are_refused_before_they_overflow_the_stack():
    data = b""
    for _ in range(500):  # AttrValue.func.attr[...]
        data = proto.blob(10, proto.blob(2, proto.blob(2, data)))
    with pytest.raises(LimitExceeded, match="nesting limit"):
        parse(tf.AttrValue, data)


def test_a_note_that_can_be_written_can_be_read():
    data = {"a": 0}
    for _ in range(limits.NESTING - 1):
        data = {"a": data}
    assert json_object(pack_note(data)[4:], "it") == data
    with pytest.raises(LimitExceeded, match="nesting limit"):
        pack_note({"a": (data["a"],), "b": [(data["a"],)]})


def test_encoding_never_swaps_the_warning_filters(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        data = bytes(v1.FromJob(v1.Hello(1, "id"), step=-1))
        assert parse(v1.FromJob, data).step == -1
