"""`version_1` was written once, from `kept_items`. It must open for ever: never rewrite it."""

import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from dbgstream._core.arrays import to_bytes
from dbgstream._core.errors import RecordingError
from dbgstream._core.events import EVIDENCE, Name, Note, TensorEvent
from dbgstream._core.stats import Stats
from dbgstream._store import Recorder, Recording
from tests.store.builders import described, record, stats_only, tensor

HERE = Path(__file__).parent
CAP = 256 << 10


def kept_items():
    job = {"run": "kept", "publisher": "p"}
    return [
        Name("never opened", kind="Linear", inputs=("x", "^y"), run="kept"),
        Note("graph", {"device": "/cpu:0"}, b"\x0a\x03\x0a\x01x", **job, seq=1, wall_time=1.0),
        tensor("x", np.float32([[1, 3], [np.nan, -np.inf]]), **job, seq=2, wall_time=1.5),
        tensor("é", np.array([0.5], ml_dtypes.bfloat16), **job, seq=3, slot=1, iteration=4),
        tensor("text", [b"a", b""], **job, seq=4, step=1, device="/cpu:0"),
        tensor("empty", np.zeros((0, 2), np.int8), **job, seq=5, step=1),
        tensor("too large", np.zeros(CAP, np.uint8), **job, seq=6, step=1),
        stats_only("x", np.float32([2, 4]), **job, seq=7, step=2),
        TensorEvent("handle", dtype="resource", missing="opaque", **job, seq=8, step=2),
        Note("gap", {"dropped": 3}, **job, seq=9, step=2),
        tensor("x", np.float64(np.inf), run="kept", rank=1, step=2),
        tensor("x", True, run="other", op=EVIDENCE),
    ]


@pytest.fixture
def kept(tmp_path):
    return shutil.copytree(HERE / "version_1", tmp_path / "kept")


def expected_events():
    events = [item for item in kept_items() if isinstance(item, TensorEvent)]
    events[4].value, events[4].missing = None, "evicted"
    return events


def test_version_1_opens(kept):
    recording = Recording(kept)
    events = list(recording.events())
    assert list(map(described, events)) == list(map(described, expected_events()))
    assert events[0].stats == Stats(4, 1, 1, 0, 0, 1, 3, 2, 1, 3)
    assert events[5].stats == Stats(2, 0, 0, 0, 0, 2, 4, 3, 1, 4)
    assert [event.rank for event in recording.events(name="x", nonfinite=True)] == [0, 1]
    assert recording.notes() == [item for item in kept_items() if isinstance(item, Note)]
    assert recording.names()[0] == kept_items()[0]
    runs = [(r.run, r.ranks, r.events, r.dropped, r.evicted_values) for r in recording.runs()]
    assert runs == [("kept", (0, 1), 8, 3, 1), ("other", (0,), 1, 0, 0)]


def test_version_1_can_be_added_to(kept):
    added = [tensor("x", [step], run="kept", step=step) for step in range(3000)]
    with Recorder(kept) as recorder:
        assert recorder.last_seq("p") == 9
        recorder.write(added)
    got = Recording(kept).events()
    assert list(map(described, got)) == list(map(described, expected_events() + added))


def test_the_example_reader_reads_both_the_kept_recording_and_a_new_one(kept, tmp_path):
    scope = runpy.run_path(HERE.parents[1] / "examples/read_recording.py")
    record(tmp_path / "new", kept_items(), max_bytes=CAP)
    expected = [
        (e.name, e.dtype, e.step, None if e.value is None else to_bytes(e.value) or None)
        for e in expected_events()
    ]
    for directory in (kept, tmp_path / "new"):
        got = list(scope["read"](directory))
        assert [(name, layout[1], r["step"], data) for name, layout, r, data in got] == expected
        assert got[0][2].tolist()[-11:] == (1, 4, 1, 1, 0, 0, 1, 3, 2, 1, 3)


def test_a_newer_format_is_refused_and_left_alone(kept):
    with closing(sqlite3.connect(kept / "index.sqlite")) as db:
        db.executescript("PRAGMA user_version = 3; DELETE FROM segments")
    before = {path: path.read_bytes() for path in kept.iterdir()}
    for opener in (Recording, Recorder):
        with pytest.raises(RecordingError, match=r"format version 3.*upgrade dbgstream"):
            opener(kept)
    assert {path: path.read_bytes() for path in before} == before
