import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal

import dbgstream
from dbgstream._wire.places import default_socket
from tests.cli.support import COMMAND, Child
from tests.store import builders


@pytest.fixture(autouse=True)
def short_home(private_environment, monkeypatch):
    """A socket's path holds about 100 bytes, which pytest's directories can pass."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        monkeypatch.setenv("DBGSTREAM_HOME", home)
        yield home


@pytest.fixture
def spawn():
    """Starts `dbgstream ARGUMENTS`, or another `program`, and kills it after the test."""
    with ExitStack() as stack:

        def start(*arguments, program=COMMAND, **options):
            child = Child([*program, *arguments], **options)
            stack.callback(child.close)
            return child

        yield start


@pytest.fixture
def serve(spawn):
    def start(*arguments, web=False, **options):
        page = ["--http-port", 0] if web else ["--no-web"]
        child = spawn("serve", "--port", 0, *page, *arguments, **options)
        child.url = child.expect(r"(grpcs?://127\.0\.0\.1:\d+)\D")[1]
        return child

    return start


@pytest.fixture
def live():
    """A listener in this process, where commands look by default."""
    with start_blocking_portal() as portal:
        manager = dbgstream.Listener(port=0, socket=default_socket(), history=1 << 26)
        with portal.wrap_async_context_manager(manager) as listener:
            yield listener


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture
def job(in_thread, live):
    with dbgstream.connect_sync(run="train") as publisher:
        publisher.ready()
        yield publisher


@pytest.fixture
def record(tmp_path):
    """Writes a recording, and gives the flags that read it."""

    def write(*items):
        builders.record(tmp_path / "runs", items).close()
        return "--record", tmp_path / "runs"

    return write
