"""The pytest plugin. It imports the rest of dbgstream only when a test asks for a fixture."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .._publish import Publisher, SyncPublisher
    from ._listener import BackgroundListener
    from ._tensors import Tensors

__all__: list[str] = []

_SETTINGS = {"watch": "*", "timeout": 10.0}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("dbgstream").addoption(
        "--dbgstream-update",
        action="store_true",
        help="write the snapshots of dbg_tensors.assert_snapshot() that are missing or differ",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "dbgstream(watch='*', timeout=10): the patterns or Rules that dbg_listener starts with, "
        "and how many seconds to wait for a tensor",
    )
    if config.pluginmanager.is_registered(sys.modules.get("pytest_asyncio.plugin", object())):
        config.pluginmanager.import_plugin(f"{__package__}._asyncio_fixtures")


def pytest_assertrepr_compare(op: str, left: object, right: object) -> list[str] | None:
    matchers = sys.modules.get(f"{__package__}._matchers")
    return matchers and matchers.explain_comparison(op, left, right)  # type: ignore[return-value]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    # Reports are all that comes back from xdist's workers.
    written = [
        path
        for reports in terminalreporter.stats.values()
        for report in reports
        if getattr(report, "when", None) == "teardown"
        for name, path in getattr(report, "user_properties", ())
        if name == "dbgstream_snapshot"
    ]
    if written:
        terminalreporter.section("tensor snapshots written")
        for path in sorted(written):
            terminalreporter.line(path)


def _settings(request: pytest.FixtureRequest) -> dict[str, Any]:
    settings = dict(_SETTINGS)
    for marker in reversed(list(request.node.iter_markers("dbgstream"))):
        if marker.args or marker.kwargs.keys() - settings.keys():
            pytest.fail("the dbgstream marker takes only watch= and timeout=", pytrace=False)
        settings |= marker.kwargs
    return settings


@pytest.fixture
def dbg_listener(request: pytest.FixtureRequest) -> Iterator[BackgroundListener]:
    """A listener of this test's own, which publishers and clients find with no arguments."""
    from ._listener import BackgroundListener

    # Not the test's own `monkeypatch`: undoing that would send tensors to the user's listener.
    with (
        BackgroundListener(_settings(request)["watch"]) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("DBGSTREAM_URL", listener.url)
        patch.setenv("DBGSTREAM_TOKEN", listener.token)
        yield listener


@pytest.fixture
def _dbg_flushed() -> list[SyncPublisher]:
    return []


@pytest.fixture
def dbg_sync_publisher(
    dbg_listener: BackgroundListener,
    _dbg_flushed: list[SyncPublisher],
) -> Iterator[SyncPublisher]:
    """A blocking publisher, connected to dbg_listener: for plain tests, PyTorch and JAX."""
    from .._publish import connect_sync

    with connect_sync(dbg_listener.url, run="test", rank=0, on_full="wait") as publisher:
        publisher.ready()
        _dbg_flushed.append(publisher)
        yield publisher
        _dbg_flushed.remove(publisher)


@pytest.fixture
def dbg_publisher(request: pytest.FixtureRequest, dbg_listener: BackgroundListener) -> Publisher:
    """A Publisher on the test's event loop, connected to dbg_listener."""
    marker = request.node.get_closest_marker("asyncio")
    if marker is None or not request.config.pluginmanager.has_plugin(
        f"{__package__}._asyncio_fixtures"
    ):
        pytest.fail(
            "dbg_publisher is for async tests that pytest-asyncio runs: add "
            "@pytest.mark.asyncio, or use dbg_sync_publisher",
            pytrace=False,
        )
    default = request.config.getini("asyncio_default_test_loop_scope")
    publisher: Publisher = request.getfixturevalue(
        f"_dbg_publisher_{marker.kwargs.get('loop_scope') or default}"
    )
    return publisher


@pytest.fixture
def dbg_tensors(
    request: pytest.FixtureRequest,
    dbg_listener: BackgroundListener,
    _dbg_flushed: list[SyncPublisher],
) -> Tensors:
    """What has reached dbg_listener, with waits and assertions."""
    from ._snapshots import Snapshots
    from ._tensors import Tensors

    node = request.node
    snapshots = Snapshots(
        node.path.parent / "__tensors__" / node.path.stem,
        # Not the node's id: xdist appends the group to that.
        ".".join(n.name for n in node.listchain() if isinstance(n, pytest.Class | pytest.Item)),
        update=request.config.getoption("dbgstream_update"),
        on_write=lambda path: node.user_properties.append(("dbgstream_snapshot", str(path))),
    )
    return Tensors(dbg_listener.recording, _dbg_flushed, snapshots, _settings(request)["timeout"])
