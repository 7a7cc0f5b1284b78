"""Makes each call of an ASGI app a request of a publisher.

A client chooses only its id. Gates are opened by listeners, and by nothing that a client sends.
"""

import asyncio
import re
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from ._core import limits
from ._core.errors import InvalidArgument
from ._publish import Publisher, SyncPublisher
from ._wire import tasks

__all__ = ["Middleware"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_HEADER = b"x-request-id"
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")
_STARTS = frozenset(("http.response.start", "websocket.accept", "websocket.http.response.start"))
# A disconnect comes after the body. This much of a paused request's is read ahead to see it.
_AHEAD_BYTES = 16 * limits.MIB
_MESSAGE_BYTES = limits.KIB  # what one costs beside its data


class Middleware:
    """Opens a request for each HTTP call and WebSocket, and returns its id as `X-Request-ID`.

    The id is the call's `X-Request-ID`, else the trace id of its `traceparent`, else a new one.
    """

    def __init__(self, app: _App, publisher: Publisher | SyncPublisher) -> None:
        if not isinstance(publisher, Publisher | SyncPublisher):
            raise InvalidArgument(f"Middleware needs a publisher, not {type(publisher).__name__}")
        self.app, self.publisher = app, publisher

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        request = self.publisher.request(_id_among(scope.get("headers", ())))
        request._caller = exchange = _Exchange(receive, send, request.id)
        try:
            with request:
                await self.app(scope, exchange.receive, exchange.send)
        finally:
            exchange.is_answered = True
            if exchange.reading_ahead:
                await tasks.stop(exchange.reading_ahead)


def _id_among(headers: Iterable[tuple[bytes, bytes]]) -> bytes | None:
    trace = None
    for name, value in headers:
        name = name.lower()
        if name == _HEADER and value.strip():
            # It goes back in a header, which must not hold a line break.
            return _CONTROL.sub(_escaped, value.strip())
        if name == b"traceparent" and trace is None:
            trace = _TRACEPARENT.match(value.strip().lower())
    return trace[1] if trace else None


def _escaped(match: re.Match[bytes]) -> bytes:
    return b"\\x%02x" % match[0][0]


def _size(message: _Message) -> int:
    data = message.get("body") or message.get("bytes") or message.get("text") or b""
    return len(data) + _MESSAGE_BYTES


class _Exchange:
    """One call's messages. It reads ahead of the app only while the request is paused."""

    def __init__(self, receive: _Receive, send: _Send, request_id: str) -> None:
        self._receive, self._send, self._id = receive, send, request_id
        self._loop, self.loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self.has_left = False
        # From then on, servers report a disconnect although the client has not given up.
        self.is_answered = False
        self.reading_ahead: asyncio.Task[None] | None = None
        self._early: deque[_Message | Exception] = deque()
        self._early_bytes = self._readers = 0
        self._changed = tasks.Signal()

    def send(self, message: _Message) -> Awaitable[None]:
        kind = message["type"]
        if kind in _STARTS:
            headers = list(message.get("headers") or ())
            if _HEADER not in [name.lower() for name, _ in headers]:
                headers.append((_HEADER, self._id.encode()))
            message = {**message, "headers": headers}
        elif kind != "websocket.send" and not message.get("more_body"):
            self.is_answered = True
        return self._send(message)

    async def receive(self) -> _Message:
        while self.reading_ahead and not self._early:
            await self._changed.wait()
        if not self._early:
            return await self._read()
        message = self._early.popleft()
        self._changed.notify()
        if isinstance(message, Exception):
            raise message
        self._early_bytes -= _size(message)
        return message

    async def _read(self) -> _Message:
        self._readers += 1
        try:
            message = await self._receive()
        finally:
            self._readers -= 1
            self._changed.notify()
        if message["type"].endswith(".disconnect") and not self.is_answered:
            self.has_left = True
        return message

    async def _read_ahead(self) -> None:
        """A task that outlives the pause, since a read that is cancelled may lose a message."""
        try:
            message = await self._read()
            self._early.append(message)
            self._early_bytes += _size(message)
        except Exception as error:  # the app's to see
            self._early.append(error)
            self._early_bytes += _AHEAD_BYTES
        finally:
            self.reading_ahead = None

    async def _watch(self) -> None:
        while not self.has_left:
            is_idle = not (self._readers or self.reading_ahead or self.is_answered)
            if is_idle and self._early_bytes < _AHEAD_BYTES:
                self.reading_ahead = tasks.spawn(self._read_ahead(), "watching a paused request")
            await self._changed.wait()

    async def wait_until_left(self) -> None:
        if threading.get_ident() == self.loop_thread:
            await self._watch()
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._watch(), self._loop))
