import pytest

import dbgstream
from dbgstream._store import Recorder


@pytest.fixture
def recorded(tmp_path):
    """Adds items to a real recording, and opens it."""

    def record(*items, **options):
        recorder = Recorder(tmp_path, durable=False)
        recorder.write(items, **options)
        recorder.close()
        opened.append(dbgstream.Recording(tmp_path))
        return opened[-1]

    opened = []
    yield record
    for recording in opened:
        recording.close()
