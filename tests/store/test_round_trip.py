import dataclasses
import math
import sqlite3
import statistics
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbgstream._core import dtypes
from dbgstream._core.events import Name, Note, TensorEvent
from dbgstream._core.stats import Stats, summarize
from dbgstream._store import Recorder, Recording
from tests.store.builders import described, record, stats_only, tensor


def test_every_dtype_comes_back_bit_for_bit_with_its_statistics(tmp_path):
    rng = np.random.default_rng(0)
    sent = []
    for dtype in dtypes.BY_NAME.values():
        if dtype.numpy is None or dtype.name == "string":
            continue
        for shape in [(), (0, 3), (3, 5), (200, 101)]:
            size = math.prod(shape) * dtype.numpy.itemsize
            bits = rng.integers(0, 2 if dtype.name == "bool" else 256, size, np.uint8)
            value = bits.view(dtype.numpy).reshape(shape)
            sent.append(TensorEvent(dtype.name, dtype=dtype.name, shape=shape, value=value))
    sent.append(tensor("text", np.array([[b"", b"a\0"], [b"\xff", b"b" * 70_000]], object)))
    sent.append(tensor("transposed", rng.random((300, 40)).T))
    got = list(record(tmp_path, sent).events())
    assert list(map(described, got)) == list(map(described, sent))
    for event in got:
        expected = summarize(event.value)
        assert dataclasses.astuple(event.stats) == pytest.approx(
            dataclasses.astuple(expected), nan_ok=True, rel=1e-5, abs=0
        ), event
        assert not event.value.flags.writeable


@given(st.lists(st.lists(st.floats(), min_size=1, max_size=6), min_size=1, max_size=6))
def test_statistics_of_a_batch_agree_with_exact_arithmetic(tmp_path_factory, tensors):
    recording = record(tmp_path_factory.mktemp("r"), [tensor("x", values) for values in tensors])
    for values, event in zip(tensors, recording.events(), strict=True):
        stats, finite = event.stats, [x for x in values if math.isfinite(x)]
        assert (stats.count, stats.nan, stats.zeros) == (
            len(values),
            sum(map(math.isnan, values)),
            values.count(0),
        )
        assert (stats.neg_inf, stats.pos_inf) == (values.count(-math.inf), values.count(math.inf))
        if not finite:
            assert np.isnan([stats.min, stats.max, stats.mean, stats.std, stats.absmax]).all()
            continue
        absmax = max(map(abs, finite))
        assert (stats.min, stats.max, stats.absmax) == (min(finite), max(finite), absmax)
        close = {"abs": absmax * 1e-15 + 1e-323, "rel": 1e-12}
        assert stats.mean == pytest.approx(float(sum(map(Fraction, finite)) / len(finite)), **close)
        assert stats.std == pytest.approx(statistics.pstdev(finite), **close)


def test_labels_and_events_without_a_value_survive(tmp_path):
    most = (1 << 63) - 1
    huge = Stats((1 << 64) - 1, 1, 2, 3, 4, -1.0, 1.0, 0.5, 0.25, 1.0)
    sent = [
        tensor("a\0'; DROP TABLE names; --é", 1.0, slot=3, op="Op", device="/gpu:0", iteration=0),
        tensor("", [1], run="", rank=7, publisher="p", step=most, seq=most, wall_time=1.7e9 + 0.1),
        tensor("back", [2], step=-most - 1, iteration=most),
        stats_only("summary", [1.0, np.nan]),
        TensorEvent("handle", dtype="resource", missing="opaque"),
        TensorEvent("meta", dtype="float32", shape=(1 << 40,), missing="unsupported: no data"),
        TensorEvent("huge", dtype="float32", missing="stats only", stats=huge),
    ]
    recording = record(tmp_path, sent)
    got = list(recording.events())
    assert list(map(described, got)) == list(map(described, sent))
    assert [event.stats for event in got[3:]] == [sent[3].stats, None, None, huge]
    assert [event.name for event in recording.events("a\0'*")] == [sent[0].name]
    assert [event.name for event in recording.events(step=most)] == [""]


def test_names_keep_their_order_and_learn_from_events(tmp_path):
    first = Name("a", kind="Linear", inputs=("x", "^y"), run="run")
    recording = record(
        tmp_path,
        [Name("never", dtype="int8", shape=(), run="run"), first],
        [tensor("undeclared", [1.0]), tensor("a", np.ones((2, 3), "float32"), device="cpu")],
        [tensor("a", np.ones((4, 3), "float32"), device="cpu"), Name("a", rank=1, run="run")],
        [Name("a", kind="Conv", run="run")],
    )
    assert recording.names() == [
        Name("never", dtype="int8", shape=(), run="run"),
        dataclasses.replace(first, kind="Conv", device="cpu", dtype="float32", shape=(4, 3)),
        Name("undeclared", dtype="float64", shape=(1,), run="run"),
        Name("a", rank=1, run="run"),
    ]
    assert [name.name for name in recording.names("*e*", rank=0)] == ["never", "undeclared"]
    assert recording.names(run="other") == []


def test_notes_and_gaps(tmp_path):
    job = {"run": "run", "publisher": "p"}
    sent = [
        Note("graph", {"device": "cpu"}, bytes(range(256)) * 30_000, **job, seq=1),
        Note("gap", {"dropped": 5}, **job, step=3, seq=2, wall_time=12.5),
        Note("gap", {"dropped": 2}, **job, step=4, seq=3, rank=1),
        Note("gap", {"dropped": "many"}, **job, step=5, seq=4),
        Note("trap", {"absmax": math.inf, "text": "\ud800"}, **job, step=4, seq=5),
    ]
    recording = record(tmp_path, sent)
    assert recording.notes() == sent
    assert recording.notes("gap", rank=0, step=range(1, 9, 2)) == [sent[1], sent[3]]
    assert recording.notes(step=4) == [sent[2], sent[4]]
    assert recording.notes(run="other") == recording.notes(step=range(0)) == []
    (run,) = recording.runs()
    assert (run.ranks, run.events, run.dropped, run.first_step) == ((0, 1), 0, 7, None)


def test_a_new_writer_carries_on_where_the_last_one_stopped(tmp_path):
    with Recorder(tmp_path) as recorder:
        reading = Recording(tmp_path)
        assert (recorder.last_seq("p"), reading.runs(), list(reading.events())) == (0, [], [])
        recorder.write([tensor("x", 1, publisher="p", seq=4), Note("gap", publisher="p", seq=9)])
    with Recorder(tmp_path) as recorder:
        assert (recorder.last_seq("p"), recorder.last_seq("q")) == (9, 0)
        recorder.write([tensor("x", 2, publisher="p", seq=10)])
        assert [event.value for event in reading.events()] == [1, 2]
    assert len(reading.names()) == len(list(tmp_path.glob("*.seg"))) == 1


def test_declaring_a_name_again_uses_up_no_id(tmp_path):
    record(tmp_path, *[[Name("a")]] * 3, [Name("b")])
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as db:
        assert db.execute("SELECT id, name FROM names").fetchall() == [(1, "a"), (2, "b")]


def test_large_commits_of_uneven_values_append_bit_for_bit(tmp_path):
    rng = np.random.default_rng(0)
    values = [rng.integers(0, 256, size, np.uint8) for size in (3, 5_000_001, 70_000, 2 << 20, 1)]
    batch = [tensor("x", value) for value in values]
    with Recorder(tmp_path) as recorder:
        recorder.write(batch)
        recorder.write(batch)
    events = Recording(tmp_path).events()
    assert all(np.array_equal(e.value, v) for e, v in zip(events, values * 2, strict=True))
