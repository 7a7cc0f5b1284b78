"""A directory of launches is read as one, and its launches never mix."""

import os
import resource
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from dbgstream._core.errors import RecordingError
from dbgstream._core.events import Name, Note
from dbgstream._core.runs import find_run
from dbgstream._store import Recorder, Recording, begin_launch, launch_folders
from dbgstream._store.recorder import Batch
from tests.store.builders import tensor


def launch(folder, launch_id, value, run="train", rank=0, wall_time=0.0):
    job = {"run": run, "rank": rank}
    items = [
        Name("declared", **job),
        tensor("x", value, **job, wall_time=wall_time),
        Note("trap", {"value": value}, **job),
    ]
    with Recorder(folder, durable=False) as recorder:
        recorder.write(items, launch_id)


def values(recording, **filters):
    return [(event.run, event.value.item()) for event in recording.events(**filters)]


@pytest.mark.parametrize("folders", ["ab", "aa", ("a/node", "b/node"), (".", "b")])
def test_a_name_means_its_newest_launch_and_older_ones_can_be_named(tmp_path, folders):
    launch(tmp_path / folders[0], "z", 1)
    recording = Recording(tmp_path)
    (first,) = recording.runs()
    assert (first.run, first.launch, first.full_name) == ("train", "z", "train@z")
    launch(tmp_path / folders[1], "y", 2, wall_time=1.0)

    old, new = runs = recording.runs()
    assert [(r.run, r.full_name, r.events) for r in runs] == [
        ("train@z", "train@z", 1),
        ("train", "train@y", 1),
    ]
    assert values(recording) == [("train@z", 1), ("train", 2)]
    for text, info, value in (("train", new, 2), ("train@y", new, 2), ("train@z", old, 1)):
        assert find_run(runs, text) == info
        assert values(recording, run=text) == values(recording, run=text, name="x")
        assert values(recording, run=text) == [(text, value)]
        assert [(n.run, n.data["value"]) for n in recording.notes(run=text)] == [(text, value)]
        assert [(n.run, n.name) for n in recording.names("d*", run=text)] == [(text, "declared")]
    assert find_run(runs, "train@x") is None and values(recording, run="train@x") == []
    assert recording.problems() == []


def test_launches_that_share_a_commit_stay_apart(tmp_path):
    with Recorder(tmp_path) as recorder:
        recorder.write_batches([Batch(key, [tensor("x", n)]) for n, key in enumerate("aba")])
    assert values(Recording(tmp_path), run="run@a") == [("run@a", 0), ("run@a", 2)]


def test_the_nodes_of_one_launch_are_one_run(tmp_path):
    launch(tmp_path / "first", "a", 0)
    launch(tmp_path / "second", "b", 1, rank=0, wall_time=2.0)
    launch(tmp_path / "second, elsewhere", "b", 2, rank=1, wall_time=1.0)
    launch(tmp_path / "first, late", "a", 3, rank=1)
    recording = Recording(tmp_path)
    assert [(r.run, r.ranks) for r in recording.runs()] == [("train@a", (0, 1)), ("train", (0, 1))]
    assert values(recording, run="train") == [("train", 2), ("train", 1)]
    assert values(recording, run="train", rank=1) == [("train", 2)]


def test_a_launch_that_has_sent_nothing_does_not_inherit_the_last_one(tmp_path):
    launch(tmp_path / "a", "a", 1)
    begin_launch(tmp_path, tmp_path / "b", "train", "b")
    recording = Recording(tmp_path)
    assert [(r.run, r.ranks) for r in recording.runs()] == [("train@a", (0,)), ("train", ())]
    assert recording.notes(run="train") == []
    launch(tmp_path / "b", "agreed later", 2)
    assert [r.full_name for r in recording.runs()] == ["train@a", "train@agreed later"]


def test_version_1_at_the_top_is_an_older_launch(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "runs")
    begin_launch(root, root / "new", "kept", "a")
    launch(root / "new", "a", 5, run="kept")
    recording = Recording(root)
    assert [(r.run, r.events) for r in recording.runs()] == [
        ("kept@none", 8),
        ("other", 1),
        ("kept", 1),
    ]
    assert len(list(recording.events(run="kept@none"))) == 8


def test_runs_without_an_id_merge_only_if_their_directories_are_named(tmp_path):
    launch(tmp_path / "a", "", 1)
    launch(tmp_path / "b", "", 2)
    assert values(Recording(tmp_path)) == [("train@a", 1), ("train", 2)]
    assert values(Recording(tmp_path / "a", tmp_path / "b")) == [("train", 1), ("train", 2)]
    assert len(values(Recording(tmp_path, tmp_path / "a"))) == 2


def test_a_name_may_hold_an_at_sign(tmp_path):
    launch(tmp_path, "a", 1, run="lr@0.1")
    launch(tmp_path, "b", 2, run="lr@0.1")
    recording = Recording(tmp_path)
    assert [r.full_name for r in recording.runs()] == ["lr@0.1@a", "lr@0.1@b"]
    assert values(recording, run="lr@0.1") == [("lr@0.1", 2)]


def in_index(script):
    def harm(folder):
        with closing(sqlite3.connect(folder / "index.sqlite")) as db:
            db.executescript(script)

    return harm


def emptied(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: (folder / "index.sqlite").write_bytes(b"junk" * 999), "not a database"),
        (lambda folder: os.truncate(folder / "index.sqlite", 5000), "malformed"),
        (lambda folder: (folder / "index.sqlite").unlink(), "has no index.sqlite"),
        (emptied, "is empty"),
        (in_index("PRAGMA user_version = 9"), "upgrade dbgstream"),
        (in_index("UPDATE blocks SET template = x''"), "damaged"),
    ],
)
def test_one_bad_launch_neither_hides_the_others_nor_is_silent(tmp_path, caplog, harm, cause):
    for number, name in enumerate("abc"):
        launch(tmp_path / name, name, number, run=name)
    harm(tmp_path / "b")
    recording = Recording(tmp_path)
    assert values(recording) == values(recording) == [("a", 0), ("c", 2)]
    (problem,) = recording.problems()
    assert str(tmp_path / "b") in problem and cause in problem
    assert [problem in record.message for record in caplog.records] == [True]
    assert {tmp_path / "a", tmp_path / "c"} <= set(launch_folders(tmp_path))
    with pytest.raises(RecordingError):
        values(Recording(tmp_path / "b", tmp_path / "a"))


def test_a_launch_that_is_deleted_is_just_gone(tmp_path):
    launch(tmp_path / "a", "a", 1)
    launch(tmp_path / "b", "b", 2)
    recording = Recording(tmp_path)
    shutil.rmtree(tmp_path / "b")
    assert (values(recording), recording.problems()) == ([("train", 1)], [])


def test_a_sweep_of_hundreds_is_read_with_few_files_and_little_memory(tmp_path):
    with Recorder(tmp_path / "0", durable=False) as recorder:
        recorder.write([tensor("x", n, wall_time=float(n), step=n) for n in range(500)], "0")
    for number in range(1, 300):
        in_index(f"PRAGMA synchronous = OFF; UPDATE runs SET launch = '{number}'")(
            shutil.copytree(tmp_path / "0", tmp_path / str(number))
        )
    recording = Recording(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        got = [event.value.item() for event in recording.events(step=range(3), reverse=True)]
        assert got == [2] * 300 + [1] * 300 + [0] * 300
        assert len(recording.runs()) == 300 and recording.problems() == []
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    tracemalloc.start()
    assert next(recording.events()).value == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20
