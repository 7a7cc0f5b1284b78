"""Writers for the fault tests, each run in a process of its own."""

import os
import resource
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from dbgstream._core.errors import RecordingError
from dbgstream._store import Recorder, Recording
from tests.store.builders import tensor

BATCH = 5


def value_of(seq):
    size = (3, 700, 40, 90_000, 1)[seq % 5] * (4 if seq % 7 == 0 else 1)
    return np.arange(size, dtype=np.float32) + (np.nan if seq % 31 == 0 else seq)


def write_next(recorder, make=value_of):
    first = recorder.last_seq("p") + 1
    seqs = range(first, first + BATCH)
    recorder.write([tensor(f"t{seq % 11}", make(seq), publisher="p", seq=seq) for seq in seqs])
    return seqs[-1]


def check(directory, acknowledged, make=value_of):
    """Everything acknowledged is there once, in order and intact, and batches are whole."""
    events = list(Recording(directory).events())
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert len(events) >= acknowledged and len(events) % BATCH == 0
    for event in events:
        assert event.missing == "evicted" or event.value.tobytes() == make(event.seq).tobytes()
    return events


def until_killed(directory, cap):
    recorder = Recorder(directory, int(cap))
    while True:
        os.write(1, f"{write_next(recorder)}\n".encode())


def on_a_full_disk(directory, what, how):
    """`how` is a limit on the size of files, or a tiny file system that `directory` is on."""
    make = value_of if what == "values" else lambda seq: np.zeros((0, seq))
    filler = Path(directory).with_name("filler")
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    recorder = Recorder(directory)
    if how == "limit":
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, unlimited[1]))
    else:
        filler.write_bytes(bytes(2 << 20))
    acknowledged = failures = 0
    while failures < 3:
        try:
            acknowledged = write_next(recorder, make)
        except RecordingError as error:
            print(error)
            failures += 1
    assert len(check(directory, acknowledged, make)) == acknowledged > 0
    recorder.close()
    if how == "mount":
        with open(filler, "ab", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(4096))
    assert len(check(directory, acknowledged, make)) == acknowledged
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    filler.unlink(missing_ok=True)
    with Recorder(directory) as recorder:
        events = check(directory, write_next(recorder, make), make)
    assert not any(event.missing for event in events)


def in_a_read_only_directory(directory, acknowledged):
    if os.geteuid() == 0:  # root may write anywhere
        # A rehearsal, because the other user may be unable to read modules that load late.
        with tempfile.TemporaryDirectory() as scratch, Recorder(scratch) as recorder:
            check(scratch, write_next(recorder))
        for path in (directory, *Path(directory).iterdir()):
            os.chown(path, 65534, -1)
        os.setuid(65534)
    for path in Path(directory).iterdir():
        path.chmod(0o400)
    os.chmod(directory, 0o500)
    check(directory, int(acknowledged))
    for place in (directory, Path(directory, "inner")):
        try:
            Recorder(place)
        except RecordingError as error:
            print(error)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
