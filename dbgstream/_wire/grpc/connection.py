"""HTTP/2 connections, and how a client makes one.

After a graceful GOAWAY, as from a proxy that reloads, the calls that the server has taken go on
for as long as they last, and new ones need another connection.
"""

import asyncio
import logging
import mmap
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from ssl import SSLContext, create_default_context
from typing import Any

from grpclib import protocol
from grpclib.config import Configuration
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import RemoteSettingsChanged
from h2.exceptions import H2Error
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame, RstStreamFrame

from ..._core import limits
from ..._core.errors import Unavailable
from .. import forks
from ..addresses import Address
from ..owners import peer_user
from ..places import is_our_choice
from ..tasks import Signal
from .frames import Joiner
from .stream import KEEPALIVE_HEADER, Stream

log = logging.getLogger("dbgstream")

Accept = Callable[[Stream], None]
_KEEPALIVE_SECONDS = 2.0
_WINDOW = 16 * limits.MIB
_FRAME = 256 * limits.KIB
_CONFIG = Configuration(http2_connection_window_size=4 * _WINDOW, http2_stream_window_size=_WINDOW)


class _Scratch(threading.local):
    """Every read on a thread lands here, and h2 copies it out at once."""

    def __init__(self) -> None:
        self.buffer = memoryview(mmap.mmap(-1, limits.MIB, mmap.MAP_PRIVATE))


_scratch = _Scratch()


class _Calls(protocol.AbstractHandler):
    def __init__(self, owner: "Connection") -> None:
        self._owner = owner

    def accept(self, stream: protocol.Stream, headers: Any, release_stream: Any) -> None:
        self._owner.accept(stream, dict(headers), release_stream)

    def cancel(self, stream: protocol.Stream) -> None:
        """The stream hears of it by itself."""

    def close(self) -> None:
        self._owner.abort()


class _ServerH2(H2Connection):
    def _handle_data_on_closed_stream(self, *arguments: Any) -> Any:
        """h2 would reset a finished call a second time, and nginx then fails the call."""
        frames, events = super()._handle_data_on_closed_stream(*arguments)
        return [frame for frame in frames if not isinstance(frame, RstStreamFrame)], events


class Connection(protocol.H2Protocol, asyncio.BufferedProtocol):
    """A server's end if it has `on_call`, and a client's otherwise."""

    def __init__(self, on_call: Accept | None = None) -> None:
        settings = H2Configuration(
            client_side=on_call is None,
            header_encoding="latin-1",
            validate_inbound_headers=False,
            validate_outbound_headers=False,
            normalize_inbound_headers=False,
            normalize_outbound_headers=False,
        )
        config = _CONFIG.__for_server__() if on_call else _CONFIG.__for_client__()
        super().__init__(_Calls(self), config, settings)
        self.changed = Signal()
        self.greeted = self.closed = False
        self._is_draining = False
        self._peer_user: int | None = None
        self._keepalive: asyncio.TimerHandle | None = None
        self.on_change: Callable[[Connection], None] = lambda _: None
        self.request_headers: list[tuple[str, str]] = []
        self.server_address = ""
        self._on_call = on_call
        self._joiner = Joiner(server=on_call is not None)

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._socket = transport.get_extra_info("socket")
        self._is_unix = self._socket.family == socket.AF_UNIX
        forks.not_for_children.add(self._socket)
        if not self._is_unix:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if self._on_call:  # now, since a socket that its job has closed has no owner
                self._peer_user = peer_user(self._socket)
        super().connection_made(transport)
        self.processor.processors[RemoteSettingsChanged] = self._on_settings
        h2 = self.connection._connection
        h2.update_settings(
            {
                SettingCodes.MAX_FRAME_SIZE: _FRAME,
                SettingCodes.MAX_CONCURRENT_STREAMS: limits.STREAMS,
            }
        )
        # h2 would take large frames only from the read after the one with the peer's ack.
        h2.max_inbound_frame_size = _FRAME
        if self._on_call:
            h2.__class__ = _ServerH2  # grpclib has made it already
        else:
            h2._frame_dispatch_table[GoAwayFrame] = self._on_goaway
        self.connection.flush()
        self._keep_alive()
        self.on_change(self)

    def _streams(self) -> dict[int, Any]:
        return {number: inner.wrapper for number, inner in self.processor.streams.items()}

    def _keep_alive(self) -> None:
        for stream in self._streams().values():
            stream.keep_alive()
        loop = asyncio.get_running_loop()
        self._keepalive = loop.call_later(_KEEPALIVE_SECONDS, self._keep_alive)

    def _on_goaway(self, frame: GoAwayFrame) -> Any:
        """h2 would refuse every frame after it. Returns frames to send and events, as h2 does."""
        if frame.error_code != ErrorCodes.NO_ERROR:
            return self.connection._connection._receive_goaway_frame(frame)
        self._is_draining = True
        for number, stream in self._streams().items():
            if number > frame.last_stream_id:
                stream.cancel(Unavailable("the server was going away, and did not take the call"))
        return [], []

    @property
    def takes_calls(self) -> bool:
        return not (self._is_draining or self.connection.is_closing())

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch.buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self.data_received(self._joiner.join(_scratch.buffer[:nbytes]))  # type: ignore[arg-type]
        except Exception as error:
            log.debug("dropping a connection that broke HTTP/2: %r", error)
            self.abort()

    def _on_settings(self, event: RemoteSettingsChanged) -> None:
        self.processor.process_remote_settings_changed(event)
        self.greeted = True
        self.changed.notify()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.closed = True
        if self._keepalive:
            self._keepalive.cancel()
        super().connection_lost(exc)
        self.connection.resume_writing()
        forks.not_for_children.discard(self._socket)
        self.changed.notify()
        self.on_change(self)

    def abort(self) -> None:
        """Unlike a close, does not wait for a frozen peer to read."""
        if not self.closed:
            self._transport.abort()

    def close_gently(self) -> None:
        self._transport.close()

    async def wait_closed(self) -> None:
        await self.changed.until(lambda: self.closed)

    def accept(self, inner: protocol.Stream, headers: dict[str, str], release: Any) -> None:
        assert self._on_call
        stream = Stream(inner, release, server=True)
        stream.headers, stream.is_unix = headers, self._is_unix
        if not self._is_unix:
            stream.peer_host = (self._transport.get_extra_info("peername") or [""])[0]
            stream.peer_user = self._peer_user
        self._on_call(stream)

    def open(self, method: str, headers: Mapping[str, str] | None = None) -> Stream:
        """Starts a call. Use the result in a `with` block."""
        if not self.takes_calls:
            raise Unavailable(f"Connection lost ({self.server_address})")
        h2 = self.connection._connection
        request = [(":method", "POST"), (":path", method), *self.request_headers]
        try:
            number = h2.get_next_available_stream_id()
            h2.send_headers(number, [*request, *(headers or {}).items()])
        except H2Error as error:
            raise Unavailable(f"cannot start a call: {error}") from None
        inner = self.connection.create_stream(stream_id=number)
        self.connection.flush()
        stream = Stream(inner, self.processor.register(inner), server=False)
        stream.server_address = self.server_address
        return stream

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()


class Channel:
    """Starts calls on a connection, or on a new one if its server has begun to go away."""

    def __init__(self, first: Connection, dial: Callable[[], Awaitable[Connection]]) -> None:
        self._first, self._dial = first, dial
        self._later: list[Connection] = []
        self._is_closed = False

    async def open(self, method: str, headers: Mapping[str, str] | None = None) -> Stream:
        for connection in (self._first, *self._later):
            if connection.takes_calls:
                return connection.open(method, headers)
        if self._first.closed or self._is_closed:
            raise Unavailable(f"Connection lost ({self._first.server_address})")
        connection = await self._dial()
        self._later = [each for each in self._later if not each.closed] + [connection]
        if self._is_closed:
            connection.abort()
        return connection.open(method, headers)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *exception: object) -> None:
        """The first connection stays its owner's to close."""
        self._is_closed = True
        for connection in self._later:
            connection.abort()


async def connect(address: Address, ssl: SSLContext | None, token: str | None) -> Connection:
    """One attempt, which lasts until the server has spoken HTTP/2. Proxy variables do not apply."""
    try:
        connection = await _dial(address, ssl)
    except (FileNotFoundError, ConnectionRefusedError) as error:
        raise Unavailable(f"no listener at {address.target}") from error
    # RuntimeError: names cannot be looked up once the interpreter is exiting.
    except (OSError, RuntimeError, UnicodeError) as error:
        raise Unavailable(f"cannot connect to {address.target}: {error}") from error
    try:
        await connection.changed.until(lambda: connection.greeted or connection.closed)
        if connection.closed:
            raise Unavailable(
                f"{address.target} closed the connection: it is no gRPC server, "
                "or one of grpc:// and grpcs:// was given for the other"
            )
    except BaseException:
        connection.abort()
        raise
    connection.server_address = address.target
    connection.request_headers = [
        (":scheme", "https" if address.scheme == "grpcs" else "http"),
        (":authority", address.target if address.host else "localhost"),
        ("te", "trailers"),
        ("content-type", "application/grpc"),
        (KEEPALIVE_HEADER, "1"),
    ]
    if token:
        connection.request_headers.append(("authorization", f"Bearer {token}"))
    return connection


async def _dial(address: Address, ssl: SSLContext | None) -> Connection:
    loop = asyncio.get_running_loop()
    if address.scheme == "unix":
        # Our sockets are in /tmp, where anyone could have put one.
        if is_our_choice(Path(address.path)) and os.stat(address.path).st_uid != os.getuid():
            raise PermissionError("the socket belongs to another user")
        return (await loop.create_unix_connection(Connection, address.path))[1]
    options: dict[str, Any] = {}
    if address.scheme == "grpcs":
        options = {"ssl": ssl or create_default_context(), "server_hostname": address.host}
        options["ssl"].set_alpn_protocols(["h2"])
    # Numbers need no lookup, and so no thread.
    hosts = ["127.0.0.1", "::1"] if address.host == "localhost" else [address.host]
    failures = []
    for host in hosts:
        try:
            return (await loop.create_connection(Connection, host, address.port, **options))[1]
        except OSError as error:
            failures.append(error)
    raise failures[0]


def backoff() -> Iterator[float]:
    """Seconds between attempts. Capped low: someone who starts a listener is waiting."""
    delay = 0.02
    while True:
        yield delay
        delay = min(delay * 1.5, 0.5)
