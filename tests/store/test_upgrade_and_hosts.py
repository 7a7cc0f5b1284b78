"""Format 1 under readers and dying writers, and directories that several hosts can see."""

import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from dbgstream._core.errors import RecordingError
from dbgstream._store import Recorder, Recording
from tests.store import writer
from tests.store.builders import described
from tests.store.test_faults import kill_a_writer
from tests.store.test_format import expected_events

VERSION_1 = Path(__file__).parent / "version_1"

# Upgrades one copy after another, each in a child that is killed one statement later. With so
# small a cache, half an upgrade reaches the disk.
KILLED_UPGRADES = """
import itertools, os, shutil, signal, sqlite3, sys
from dbgstream._store import Recorder

def connect(*arguments, real=sqlite3.connect, **options):
    db = real(*arguments, **options)
    db.execute("PRAGMA cache_size = 1")
    count = itertools.count()
    db.set_trace_callback(lambda _: next(count) == last and os.kill(os.getpid(), signal.SIGKILL))
    return db

sqlite3.connect = connect
for last in itertools.count():
    copy = shutil.copytree(sys.argv[1], f"{sys.argv[2]}/{last}")
    if not os.fork():
        Recorder(copy)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.wait()[1])
    print(code)
    if code >= 0:
        break
"""


def contents(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


def assert_whole(directory):
    recording = Recording(directory)
    assert list(map(described, recording.events())) == list(map(described, expected_events()))
    assert [(info.run, info.events, info.dropped) for info in recording.runs()] == [
        ("kept", 8, 3),
        ("other", 1, 0),
    ]


def version_of(directory):
    with closing(sqlite3.connect(directory / "index.sqlite")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_reading_version_1_changes_no_file_and_adds_none(tmp_path):
    kept = shutil.copytree(VERSION_1, tmp_path / "kept")
    before = contents(kept)
    assert_whole(kept)
    assert contents(kept) == before


def test_an_upgrade_can_be_killed_at_every_statement(tmp_path):
    command = [sys.executable, "-c", KILLED_UPGRADES, VERSION_1, tmp_path]
    codes = list(map(int, subprocess.check_output(command, timeout=120).split()))
    assert codes == [-signal.SIGKILL] * (len(codes) - 1) + [0]
    versions = []
    for number in range(len(codes)):
        copy = tmp_path / str(number)
        assert_whole(copy)
        versions.append(version_of(copy))
        Recorder(copy, durable=False).close()
        assert_whole(copy)
        assert version_of(copy) == 2
    assert versions == sorted(versions) and versions.count(1) > 15 and versions.count(2) > 1


def test_another_host_reads_a_busy_writer_but_may_not_write(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")

    def meanwhile(acknowledged):
        with pytest.raises(RecordingError, match=r"on the host .* subdirectory of its own"):
            Recorder(tmp_path)
        while acknowledged < 200:
            try:
                acknowledged = len(writer.check(tmp_path, acknowledged))
            except RecordingError as error:
                if "Read it on that host" not in str(error):
                    raise

    acknowledged = kill_a_writer(tmp_path, 8 << 20, 0, meanwhile)
    before = contents(tmp_path)
    writer.check(tmp_path, acknowledged)
    (mark,) = tmp_path.glob("writer@*")
    # The lock is free now, as it always looks where `flock` is local to a node.
    with pytest.raises(RecordingError, match=f"delete {mark}"):
        Recorder(tmp_path)
    assert contents(tmp_path) == before
    mark.unlink()
    with Recorder(tmp_path) as recorder:
        writer.check(tmp_path, writer.write_next(recorder))
