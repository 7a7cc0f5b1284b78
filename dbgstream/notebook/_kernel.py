"""Where a kernel's jobs send their data, and how its cells get that back."""

import logging
import os
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from .._adapt.sharing import bring_up_to_date
from .._core import markup
from .._core.errors import Error, InvalidArgument, NotFound, Unavailable, Unsupported
from .._core.events import check_index
from .._core.ipython import kernel_shell
from .._core.paths import RUNS
from .._launch import identity
from .._publish import SyncPublisher, connect_sync
from .._wire.addresses import chosen_url, default_url

if TYPE_CHECKING:
    from .._store import Recording
    from ._host import Host

log = logging.getLogger("dbgstream")
_DELIVERY_SECONDS = 5.0


class Link(str):
    """A page's address, which a notebook shows as a link. The page refuses to be framed."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        text = f"Open dbgstream's page at {self.partition('?')[0]}"
        return markup.tag("a", text, href=self, target="_blank", rel="noreferrer")


def _progress(publisher: SyncPublisher) -> object:
    return publisher.current_step, publisher.counters()


class _Kernel:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.host: Host | None = None
        # In a forked child, collecting its parent's host would wait for ever to close it.
        self.inherited: list[Host | None] = []
        # Those that are open, each with its progress when it last reported.
        self.publishers: dict[SyncPublisher, object] = {}
        # The socket of the kernel's own listener, and the URL of the last connection.
        self.own_url: str | None = None
        self.last_url: str | None = None
        self.runs_of_cell: dict[int, int] = {}

    def started_host(self) -> "Host":
        # A script has no use for a listener's modules, which are slow to load.
        from ._host import Host

        if self.host is None:
            self.host = Host()
            # Not `atexit`: by then Python has shut the thread pools that write the recording.
            threading._register_atexit(self.close)  # type: ignore[attr-defined]
        return self.host

    def destination(self, run: str, launch: str) -> str | None:
        """The URL of the kernel's listener, which it starts unless the user has another."""
        if chosen_url():
            return None
        if self.own_url is None:
            host = self.started_host()
            try:
                host.directory_of(default_url())
            except Unavailable:
                self.own_url = host.listen(run, launch)
        return self.own_url

    def next_run(self, cell: int) -> tuple[str, str]:
        """A launch for each cell, or `why` would go on naming a fault that the next one fixed."""
        given = identity.given()
        launch = given["launch"] or f"{identity.default_launch()}.{cell}"
        count = self.runs_of_cell[cell] = self.runs_of_cell.get(cell, 0) + 1
        return given["run"] or (f"cell{cell}" if count == 1 else f"cell{cell}-{count}"), launch

    def after_cell(self, _: object = None) -> None:
        """Adapters report as steps go by, and no step may follow for hours."""
        for publisher, before in list(self.publishers.items()):
            publisher.adapter.settle()  # a fault may be waiting for its update
            if _progress(publisher) != before:
                bring_up_to_date(publisher)
                publisher.adapter.deliver(_DELIVERY_SECONDS)
                self.publishers[publisher] = _progress(publisher)

    def close(self) -> None:
        for publisher in list(self.publishers):
            with suppress(Error):
                publisher.close()
        if self.host is not None:
            host, self.host, self.own_url = self.host, None, None
            host.close()

    def forked(self) -> None:
        """The parent's threads are not here, but its socket still answers."""
        self.inherited.append(self.host)
        self.lock, self.host, self.publishers = threading.RLock(), None, {}


_kernel = _Kernel()
os.register_at_fork(after_in_child=_kernel.forked)


def connect() -> SyncPublisher:
    """`connect_sync()`, which in a kernel with no listener starts one that records."""
    shell = kernel_shell()
    if shell is None:
        return connect_sync()
    with _kernel.lock:
        run, launch = _kernel.next_run(shell.displayhook.prompt_count)
        try:
            url = _kernel.destination(run, launch)
        except Exception as error:  # whatever it is, the cell must go on
            log.warning("dbgstream: nothing will be recorded until a listener starts: %s", error)
            url = None
        with identity.adopted(run, launch):
            publisher = connect_sync(url)
        _kernel.last_url = url or publisher.urls[0]
        _kernel.publishers[publisher] = None
    publisher.adapter.on_close(lambda: _kernel.publishers.pop(publisher, None))
    shell.events.register("post_run_cell", _kernel.after_cell)
    return publisher


def recording() -> "Recording":
    """What this kernel's jobs have sent, and go on sending. Before any, what earlier ones did."""
    from .._store import Recording

    with _kernel.lock:
        url = _kernel.last_url
        directory = _kernel.started_host().directory_of(url) if url else str(RUNS)
    if directory is None or not os.path.isdir(directory):
        if url:
            raise Unsupported(f"{url} keeps no recording on this machine: ask it with a Client")
        raise NotFound(f"this kernel has attached no model, and there is no ./{RUNS}")
    for publisher in list(_kernel.publishers):
        if publisher.connected:
            with suppress(Error):  # a reader gets what has arrived
                publisher.flush(_DELIVERY_SECONDS)
    _kernel.after_cell()
    return Recording(directory)


def page(source: "Recording | None" = None, *, port: int | None = None) -> Link:
    """Serves the page on loopback until the kernel ends, and returns its link.

    It shows this kernel's jobs, or else the recording `source`, read-only. With no `port` it
    takes 6065, or a free one.
    """
    from .._store import Recording

    if source is not None and not isinstance(source, Recording):
        kind = type(source).__name__
        raise InvalidArgument(f"page takes a dbgstream.Recording(DIRECTORY), not a {kind}")
    if port is not None:
        port = check_index("the page's port", port, bits=16)
    is_own = _kernel.host and _kernel.host.url and _kernel.host.url == _kernel.last_url
    if source is None and not is_own:
        source = recording()
    with _kernel.lock:
        return Link(_kernel.started_host().serve(source, port))
