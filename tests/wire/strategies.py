"""Hypothesis strategies for everything that a batch can carry, and exact comparison of it."""

import math
import struct
from dataclasses import astuple

import numpy as np
from hypothesis import strategies as st

from dbgstream import Name, Note, Stats, TensorEvent
from dbgstream._core import dtypes

texts = st.text(max_size=6)
words = st.sampled_from(["", "a", "b/c:0", "é\0"]) | texts
indexes = st.sampled_from([0, 1, 127, 128, (1 << 31) - 1])
counters = st.integers(0, (1 << 62) - 1)
times = st.floats(allow_nan=False, allow_infinity=False)
shapes = st.lists(st.integers(0, 3), max_size=4).map(tuple)
DTYPES = sorted(name for name, dtype in dtypes.BY_NAME.items() if dtype.numpy is not None)


@st.composite
def contents(draw):
    """Any bit pattern, so signalling NaNs and negative zeros too."""
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(shapes)
    described, count = {"dtype": dtype, "shape": shape}, math.prod(shape)
    form = draw(st.sampled_from(["value", "value", "stats", "nothing"]))
    if form == "nothing":
        return {**described, "missing": draw(st.text(min_size=1, max_size=6))}
    if form == "stats":
        moments = draw(st.tuples(*[st.floats()] * 5))
        stats = Stats(count + 10, *draw(st.permutations([1, 2, 3, 4])), *moments)
        return {**described, "missing": "stats only", "stats": stats}
    if dtype == "string":
        value = np.empty(count, object)
        value[:] = draw(st.lists(st.binary(max_size=4), min_size=count, max_size=count))
    else:
        storage = dtypes.named(dtype).numpy
        size = count * storage.itemsize
        value = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), storage)
    return {**described, "value": value.reshape(shape, order=draw(st.sampled_from("CF")))}


_stamp = {
    "run": words,
    "rank": indexes,
    "publisher": words,
    "step": counters,
    "seq": counters,
    "wall_time": times,
    "request": st.none() | words.filter(bool),
}
_where = {"name": words, "slot": indexes, "op": words, "device": words}
events = st.builds(
    lambda content, **fields: TensorEvent(**content, **fields),
    contents(),
    iteration=st.none() | counters,
    **_where,
    **_stamp,
)
_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
notes = st.builds(
    Note, words, st.dictionaries(texts, _json, max_size=2), st.binary(max_size=9), **_stamp
)
items = events | notes
names = st.builds(
    Name,
    dtype=words,
    shape=st.none() | st.lists(st.integers(-1, 1 << 40), max_size=3).map(tuple),
    kind=words,
    inputs=st.lists(words, max_size=3).map(tuple),
    run=words,
    rank=indexes,
    **_where,
)


def stored_bytes(event):
    """As protos/dbgstream/v1/batch.proto defines them, without the code under test."""
    if event.value is None:
        return struct.pack("<5Q5d", *astuple(event.stats)) if event.stats else b""
    if event.dtype != "string":
        return event.value.tobytes("C")
    strings = event.value.ravel("C").tolist()
    return b"".join([*(len(item).to_bytes(8, "little") for item in strings), *strings])


def exactly(item):
    """Equal only for items that are the same in every bit, NaNs included."""
    if isinstance(item, Note):
        return repr(item), item.blob
    fields = [getattr(item, name) for name in item.__slots__ if name not in ("value", "_stats")]
    layout = None if item.value is None else (item.value.dtype, item.value.shape)
    return repr(fields), layout, stored_bytes(item)
