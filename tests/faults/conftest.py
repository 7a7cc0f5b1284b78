import itertools
import tempfile
from pathlib import Path

import pytest

from dbgstream import Listener, Rule
from dbgstream._publish import sender

pytest.register_assert_rewrite("tests.faults.accounting", "tests.faults.processes")


@pytest.fixture
def no_backoff(monkeypatch):
    """For tests that would spend their time between attempts to connect."""
    monkeypatch.setattr(sender, "backoff", lambda: itertools.repeat(0.005))


@pytest.fixture
def sock():
    """A path for a socket, which pytest's own directories are too deep for."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory) / "s"


@pytest.fixture
async def listener():
    async with Listener(0, rules=[Rule("*", "values")]) as opened:
        yield opened


@pytest.fixture
async def events(listener):
    async with listener.subscribe(max_bytes=1 << 31) as subscription:
        yield subscription
