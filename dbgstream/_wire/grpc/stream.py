"""One gRPC call, the same at both ends, on grpclib's HTTP/2 layer.

grpclib's own call objects report a lost peer by cancelling tasks, which drops the messages
that had already arrived and can swallow a real cancellation, and they read messages of any
size. Here a lost peer is an exception after the last whole message, `receive` is safe to
cancel, and a cancelled `send` ends the call instead of corrupting it.
"""

import asyncio
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from grpclib import protocol
from h2.errors import ErrorCodes
from h2.exceptions import H2Error

from ..._core import errors, limits
from ..._core.arrays import Bytes
from ..tasks import Signal
from .frames import data_head
from .statuses import Unimplemented, check_is_grpc, check_trailers, trailers_for

_PREFIX = struct.Struct(">?I")
# Where the kernel must find pages for each frame, a message would hold up the event loop.
_SLOW_WRITE_SECONDS = 0.0005
_MOST_PARTS = 32
_RESPONSE = [(":status", "200"), ("content-type", "application/grpc")]
# A proxy ends a call that is idle in either direction. Between our own peers, which say so with
# this header, an idle call carries a message of one unused field, and its reader skips it.
KEEPALIVE_HEADER = "dbgstream-keepalive"
_KEEPALIVE = b"\xf8\xff\xff\xff\x0f\x00"


def _cut(queue: deque[Bytes], size: int) -> list[Bytes]:
    """Takes the first `size` bytes off the queue, without copying them."""
    pieces = []
    while size:
        piece = queue.popleft()
        if len(piece) > size:
            view = memoryview(piece)
            queue.appendleft(view[size:])
            piece = view[:size]
        pieces.append(piece)
        size -= len(piece)
    return pieces


class Stream:
    """Stands in for both the buffer and the cancelling wrapper of a grpclib stream."""

    def __init__(self, inner: protocol.Stream, release: Callable[[], None], *, server: bool):
        self.limit = limits.MESSAGE_BYTES
        self.headers: dict[str, str] = {}  # the peer's
        self.is_unix = False
        self.peer_host = ""
        self.peer_user: int | None = None  # see `owners.peer_user`
        self.server_address = ""  # at a client's end
        self.changed = Signal()
        self._inner, self._release, self._server = inner, release, server
        self._h2, self._connection = inner._h2_connection, inner.connection
        self._id: int = inner.id  # type: ignore[assignment]
        self._frames: deque[Bytes] = deque()
        self._buffered = self._unacknowledged = 0
        self._size: int | None = None
        self._ended = self._closed = False
        self._answered = not server
        self._awaits_response = not server
        self._is_idle = self._has_ended_sending = False
        self._lost: str | None = None
        self._interruption: errors.Error | None = None
        self._sending = asyncio.Lock()
        stand_in: Any = self
        inner.buffer = inner.wrapper = stand_in

    # What grpclib calls.

    def add(self, data: bytes, flow_size: int) -> None:
        if data:
            self._frames.append(data)
        self._buffered += len(data)
        self._unacknowledged += flow_size
        self.changed.notify()

    def eof(self) -> None:
        self._ended = True
        self._inner.window_updated.set()
        self.changed.notify()

    def unacked_size(self) -> int:
        size, self._unacknowledged = self._unacknowledged, 0
        return size

    def cancel(self, error: Exception) -> None:
        self._lost = self._lost or str(error)
        self._inner.window_updated.set()
        self.changed.notify()

    # Reading.

    @property
    def lost(self) -> bool:
        return self._lost is not None

    def poll(self) -> Bytes | None:
        """The next message, if all of it is here."""
        self._read_response_headers()
        while (message := self._poll_any()) is not None:
            if len(message) != len(_KEEPALIVE) or message != _KEEPALIVE:
                return message
        return None

    def _read_response_headers(self) -> None:
        if self._awaits_response and self._inner.headers:
            self.headers = dict(self._inner.headers)
            check_is_grpc(self.headers, self.server_address)
            self._awaits_response = False

    def _poll_any(self) -> Bytes | None:
        if self._size is None:
            if self._buffered < _PREFIX.size:
                return None
            compressed, size = _PREFIX.unpack(self._take(_PREFIX.size))
            if compressed:
                raise Unimplemented("compressed messages are not supported")
            if size > self.limit:
                raise errors.LimitExceeded(
                    f"a message of {size} bytes is past the message size limit {self.limit}"
                )
            self._size = size
        if self._buffered < self._size:
            return None
        size, self._size = self._size, None
        return self._take(size)

    def _take(self, size: int) -> Bytes:
        self._buffered -= size
        parts = _cut(self._frames, size)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def receive(self) -> Bytes | None:
        """The next message, or None after the last. Raises the server's error, if it sent one."""
        while True:
            if (message := self.poll()) is not None:
                return message
            if self._ended or self._lost:
                self._check_end()
                return None
            if self._interruption:
                raise self._interruption
            # Only a reader with nothing to read opens the window, which bounds the buffer.
            if not self._connection.is_closing():
                self._connection.ack(self._id, self.unacked_size())
            await self.changed.wait()

    async def receive_one(self) -> Bytes:
        message = await self.receive()
        if message is None:
            raise errors.ProtocolError("the peer ended the call without a message")
        return message

    def interrupt(self, error: errors.Error | None) -> None:
        """Makes `receive` raise where it would have waited. None takes that back."""
        self._interruption = error
        self.changed.notify()

    def _loss(self) -> errors.Unavailable:
        where = f" ({self.server_address})" if self.server_address else ""
        return errors.Unavailable(f"{self._lost or 'Connection lost'}{where}")

    def _check_end(self) -> None:
        self._read_response_headers()
        if not self._ended:
            raise self._loss()
        if not self._server:
            check_trailers(dict(self._inner.trailers or self._inner.headers or ()))
        if self._buffered or self._size is not None:
            raise errors.ProtocolError("truncated message: the stream ended inside it")

    # Writing.

    def _check_writable(self) -> None:
        if self._ended and not self._server:
            self._read_response_headers()
            check_trailers(dict(self._inner.trailers or self._inner.headers or ()))
            raise errors.Unavailable("the server ended the call")
        if self._lost or self._connection.is_closing():
            raise self._loss()

    async def send(self, *parts: Bytes) -> None:
        """Sends the parts as one message. Cancelling this half way ends the call."""
        size = sum(map(len, parts))
        parts = _PREFIX.pack(False, size), *parts
        rest = deque([b"".join(parts)] if len(parts) > _MOST_PARTS else parts)
        left = whole = _PREFIX.size + size
        async with self._sending:
            try:
                while left:
                    self._check_writable()
                    self._answer()
                    room = self._h2.local_flow_control_window(self._id)
                    if not self._connection.write_ready.is_set():
                        await self._connection.write_ready.wait()
                    elif room <= 0:
                        self._inner.window_updated.clear()
                        await self._inner.window_updated.wait()
                    else:
                        size = min(room, left, self._h2.max_outbound_frame_size)
                        began = time.perf_counter()
                        self._write_frame(size, _cut(rest, size))
                        left -= size
                        if left and time.perf_counter() - began > _SLOW_WRITE_SECONDS:
                            await asyncio.sleep(0)
            except H2Error as error:
                raise errors.Unavailable(f"the call has ended: {error}") from None
            finally:
                if 0 < left < whole:
                    self.close()

    def _write_frame(self, size: int, pieces: list[Bytes]) -> None:
        """A DATA frame. h2 would copy it four times, and needs only its windows kept right."""
        self._is_idle = False
        self._connection.flush()
        self._h2.outbound_flow_control_window -= size
        self._h2.streams[self._id].outbound_flow_control_window -= size
        self._inner._transport.write(b"".join([data_head(size, self._id), *pieces]))

    def _answer(self) -> None:
        if not self._answered:
            self._answered = True
            agreed = [(KEEPALIVE_HEADER, "1")] if KEEPALIVE_HEADER in self.headers else []
            self._h2.send_headers(self._id, _RESPONSE + agreed)

    def keep_alive(self) -> None:
        """Called at intervals. Writes only if nothing was written since the last, and it can."""
        was_idle, self._is_idle = self._is_idle, True
        if not was_idle or self._has_ended_sending or self._sending.locked() or self.lost:
            return
        if KEEPALIVE_HEADER not in (self.headers or dict(self._inner.headers or ())):
            return
        message = _PREFIX.pack(False, len(_KEEPALIVE)) + _KEEPALIVE
        if self._inner.closable and self._connection.write_ready.is_set():
            self._answer()
            if self._h2.local_flow_control_window(self._id) >= len(message):
                self._write_frame(len(message), [message])
                self._is_idle = True

    def end(self) -> None:
        """A client's half-close. If the call is already over, `receive` says why."""
        self._has_ended_sending = True
        if self._inner.closable:
            with suppress(H2Error):
                self._h2.end_stream(self._id)
                self._connection.flush()

    def finish(self, error: BaseException | None = None) -> None:
        """A server's last word."""
        trailers = trailers_for(error)
        if self._inner.closable:
            with suppress(H2Error):
                headers = trailers if self._answered else _RESPONSE + trailers
                self._h2.send_headers(self._id, headers, end_stream=True)
                self._connection.flush()
        self.close(ErrorCodes.NO_ERROR)

    def close(self, code: ErrorCodes = ErrorCodes.CANCEL) -> None:
        """Ends the call at once, whatever state it is in."""
        if self._closed:
            return
        self._closed = True
        if self._inner.closable:
            with suppress(H2Error):
                self._h2.reset_stream(self._id, code)
                self._connection.flush()
        self.cancel(errors.Closed("the call was closed"))
        self._release()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
