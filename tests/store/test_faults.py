import errno
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from dbgstream._core.errors import RecordingError
from dbgstream._core.events import Name, Note
from dbgstream._store import Recorder, Recording, files
from tests.store import writer
from tests.store.builders import disk_bytes, record, tensor

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-m", "tests.store.writer", *map(str, arguments)]


def output_of(arguments):
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kill_a_writer(directory, cap, after, meanwhile=lambda acknowledged: None):
    """Returns the last number that the writer acknowledged."""
    arguments = command("until_killed", directory, cap)
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            first = process.stdout.readline()
            meanwhile(int(first))
            time.sleep(after)
        finally:
            process.kill()
        return int((first + process.stdout.read()).split()[-1])


@pytest.mark.parametrize("cap", [4 << 20, 1 << 30], ids=["evicting", "growing"])
def test_sigkill_at_any_moment_loses_nothing_acknowledged(tmp_path, cap):
    rng = random.Random(cap)
    for _ in range(8):
        events = writer.check(tmp_path, kill_a_writer(tmp_path, cap, rng.uniform(0, 0.04)))
    (run,) = Recording(tmp_path).runs()
    assert run.evicted_values == sum(event.value is None for event in events)
    assert (run.evicted_values > 0) == (cap < 1 << 30)
    Recorder(tmp_path, cap).close()
    held = sum(event.value.nbytes for event in events if event.value is not None)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.seg")) == held


def test_another_process_reads_while_it_is_written_but_may_not_write(tmp_path):
    def meanwhile(acknowledged):
        with pytest.raises(RecordingError, match="another writer"):
            Recorder(tmp_path)
        while acknowledged < 400:
            acknowledged = len(writer.check(tmp_path, acknowledged))

    kill_a_writer(tmp_path, 8 << 20, 0, meanwhile)


def test_a_second_writer_in_one_process_is_refused_and_harms_nothing(tmp_path):
    with Recorder(tmp_path) as recorder:
        with pytest.raises(RecordingError, match="another writer"):
            Recorder(tmp_path)
        writer.check(tmp_path, writer.write_next(recorder))
    with pytest.raises(RecordingError, match="closed"):
        recorder.write([])


def test_values_are_on_disk_before_the_index_shows_them(tmp_path, monkeypatch):
    seen = []

    def watched_sync(descriptor):
        seen.append((os.fstat(descriptor).st_size, len(list(Recording(tmp_path).events()))))

    monkeypatch.setattr(files, "sync_data", watched_sync)
    with Recorder(tmp_path) as recorder:
        recorder.write([tensor("small", np.zeros(8, np.uint8))] * 2)
        recorder.write([tensor("large", np.zeros(5 << 20, np.uint8))])
    assert seen == [(16, 0), (16 + (5 << 20), 2)]


@pytest.mark.parametrize("size", [8, 5 << 20])
def test_a_failed_write_leaves_nothing_and_can_be_repeated(tmp_path, monkeypatch, size):
    def failing_sync(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    event = tensor("new", np.ones(size, np.uint8), publisher="q", seq=1)
    batch = [Name("declared", run="run"), event, Note("gap", {"dropped": 3}, run="run")]
    with Recorder(tmp_path) as recorder:
        recorder.write([tensor("old", np.uint8(1))])
        recording = Recording(tmp_path)
        before = recording.runs(), recording.names()
        with monkeypatch.context() as patch, pytest.raises(RecordingError, match="Input/output"):
            patch.setattr(files, "sync_data", failing_sync)
            recorder.write(batch)
        assert (recording.runs(), recording.names(), recorder.last_seq("q")) == (*before, 0)
        assert [path.stat().st_size for path in tmp_path.glob("*.seg")] == [1]
        recorder.write(batch)
    assert [(e.name, e.value.sum()) for e in recording.events()] == [("old", 1), ("new", size)]
    assert recording.runs()[0].dropped == 3


@pytest.mark.parametrize("what", ["values", "index"])
def test_past_a_limit_on_file_size_nothing_false_is_acknowledged(tmp_path, what):
    errors = output_of(command("on_a_full_disk", tmp_path / "r", what, "limit"))
    assert errors.count(f"cannot write to {tmp_path / 'r'}") == 3


@pytest.mark.parametrize("what", ["values", "index"])
def test_on_a_full_disk_nothing_false_is_acknowledged(tmp_path, what):
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this system does not let a user mount a file system")
    errors = output_of([*on_small_disk, *command("on_a_full_disk", tmp_path / "r", what, "mount")])
    assert errors.count("No space left" if what == "values" else "disk is full") == 3


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_a_read_only_directory_can_be_read_but_not_recorded_in(ending):
    # Not under tmp_path, which only this user may enter.
    with tempfile.TemporaryDirectory() as directory:
        if ending == "killed":
            acknowledged = kill_a_writer(directory, 1 << 30, 0)
        else:
            with Recorder(directory) as recorder:
                acknowledged = writer.write_next(recorder)
        errors = output_of(command("in_a_read_only_directory", directory, acknowledged))
    assert errors.count("cannot record in") == errors.count("Permission denied") == 2


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "lost", "cause"),
    [
        (flip_a_bit, [1], "wrong checksum"),
        (lambda path: os.truncate(path, 1700), [2, 3], "cut short"),
        (os.unlink, [0, 1, 2, 3], "No such file"),
    ],
)
def test_a_damaged_segment_costs_only_the_values_in_the_damage(tmp_path, harm, lost, cause):
    sent = [tensor("x", np.full(100, float(step)), step=step) for step in range(5)]
    record(tmp_path, sent[:4])
    (segment,) = tmp_path.glob("*.seg")
    harm(segment)
    for event in record(tmp_path, sent[4:]).events():
        assert event.stats.mean == event.step
        if event.step in lost:
            assert event.value is None
            assert event.missing.startswith(f"damaged: {segment.name}") and cause in event.missing
        else:
            assert (event.value == event.step).all()


def test_a_damaged_blob_is_reported_in_its_note(tmp_path):
    recording = record(tmp_path, [Note("graph", {"device": "d"}, bytes(2000))])
    flip_a_bit(*tmp_path.glob("*.seg"))
    (note,) = recording.notes()
    assert (note.blob, note.data["device"], note.data["missing"][:7]) == (b"", "d", "damaged")


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE blocks SET records = x'00'",
        "UPDATE blocks SET template = x''",
        "UPDATE blocks SET layouts = '[[1'",
        "UPDATE blocks SET layouts = '[]'",
        "UPDATE blocks SET layouts = replace(layouts, '[]', '[5]')",
        "DELETE FROM publishers",
        "DROP TABLE segments",
        "UPDATE names SET id = -9",
        "UPDATE runs SET started = 'x'",
    ],
)
def test_a_damaged_index_is_an_error_that_names_the_recording(tmp_path, harm):
    recording = record(tmp_path, [tensor("x", 1), tensor("x", 2)])
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as db:
        db.executescript(harm)
    with pytest.raises(RecordingError, match=f"cannot read {tmp_path}"):
        list(recording.events("x", run=recording.runs()[0].run))


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
def test_a_foreign_index_is_refused_and_left_alone(tmp_path, content):
    (tmp_path / "index.sqlite").write_bytes(content)
    for opener in (Recording, Recorder):
        with pytest.raises(RecordingError, match=str(tmp_path)):
            opener(tmp_path)
    assert (tmp_path / "index.sqlite").read_bytes() == content


def test_segments_without_their_index_are_not_cleared_away(tmp_path):
    record(tmp_path, [tensor("x", 1)])
    for path in tmp_path.glob("index.*"):
        path.unlink()
    with pytest.raises(RecordingError, match="segments but no index"):
        Recorder(tmp_path)
    assert disk_bytes(tmp_path) == 8


def test_a_deleted_directory_acknowledges_nothing(tmp_path):
    with Recorder(tmp_path / "r") as recorder:
        shutil.rmtree(tmp_path / "r")
        with pytest.raises(RecordingError, match="deleted"):
            recorder.write([Note("gap")])


def test_files_are_private_whatever_the_umask(tmp_path):
    previous = os.umask(0)
    try:
        with Recorder(tmp_path / "r") as recorder:
            recorder.write([tensor("x", 1)])
            modes = {p.suffix: stat.S_IMODE(p.stat().st_mode) for p in tmp_path.rglob("*")}
    finally:
        os.umask(previous)
    suffixes = [".sqlite", ".sqlite-wal", ".sqlite-shm", ".lock", ".reserve", ".seg"]
    assert modes == {"": 0o700} | dict.fromkeys(suffixes, 0o600)
