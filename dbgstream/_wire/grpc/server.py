"""A gRPC server that owns its connections and the task of every call.

It accepts for itself. asyncio's server forgets connections that are half set up when it
closes, and when descriptors run out it logs a traceback for each place in the backlog.
"""

import asyncio
import errno
import fcntl
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from ssl import SSLContext

import anyio

from ..._core import limits
from ..._core.errors import Error, LimitExceeded, Unavailable
from .. import forks, tasks
from ..addresses import Address
from ..places import is_our_choice
from .connection import Connection
from .statuses import Unimplemented
from .stream import Stream

log = logging.getLogger("dbgstream")

Handler = Callable[[Stream], Awaitable[None]]
_BACKLOG = 1024
_GREETING_SECONDS = 60.0
_REST_SECONDS = 1.0


class Server:
    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        self._listening = ExitStack()
        self._accepting = True
        self._greetings: dict[asyncio.Task[None], socket.socket] = {}
        self._connections: set[Connection] = set()
        self._calls: dict[asyncio.Task[None], Stream] = {}
        self._changed = tasks.Signal()

    async def listen_tcp(self, host: str, port: int, ssl: SSLContext | None) -> int:
        """Returns the port."""
        if ssl:
            ssl.set_alpn_protocols(["h2"])
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            bound = self._listening.enter_context(socket.create_server(where, family=family))
        except (OSError, UnicodeError) as error:
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            reason = f"port {port} is already in use" if taken else error
            target = Address("grpc", host, port).target
            raise Unavailable(f"cannot listen on {target}: {reason}") from error
        self._listen(bound, ssl)
        return int(bound.getsockname()[1])

    async def listen_unix(self, path: Path) -> None:
        try:
            bound = self._bind(path)
        except OSError as error:
            taken = isinstance(error, BlockingIOError)
            reason = "another listener is using it" if taken else error.strerror or error
            raise Unavailable(f"cannot listen on {path}: {reason}") from error
        self._listen(bound, None)

    def _bind(self, path: Path) -> socket.socket:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_our_choice(path) and path.parent.stat().st_uid != os.getuid():
            raise PermissionError("its directory belongs to another user")
        if path.exists() and not path.is_socket():
            raise FileExistsError("it exists and is not a socket")
        # The lock keeps two listeners that start together from both replacing a dead one's socket.
        descriptor = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        lock = self._listening.enter_context(os.fdopen(descriptor, "wb"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._listening.enter_context(forks.kept_from_children(lock))
        _remove_if_dead(path)
        bound = self._listening.enter_context(socket.socket(socket.AF_UNIX))
        bound.bind(str(path))
        self._listening.callback(path.unlink, missing_ok=True)
        path.chmod(0o600)  # nobody can connect before `listen`
        return bound

    def _listen(self, bound: socket.socket, ssl: SSLContext | None) -> None:
        bound.setblocking(False)
        bound.listen(_BACKLOG)
        self._listening.enter_context(forks.kept_from_children(bound))
        self._listening.callback(asyncio.get_running_loop().remove_reader, bound)
        self._await_peers(bound, ssl)

    def _await_peers(self, bound: socket.socket, ssl: SSLContext | None) -> None:
        if self._accepting:
            asyncio.get_running_loop().add_reader(bound, self._accept, bound, ssl)

    def _accept(self, bound: socket.socket, ssl: SSLContext | None) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_BACKLOG):
            try:
                accepted = bound.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("dbgstream: cannot take more connections for now: %s", error.strerror)
                loop.remove_reader(bound)
                loop.call_later(_REST_SECONDS, self._await_peers, bound, ssl)
                return
            task = tasks.spawn(self._greet(accepted, ssl), "greeting a peer")
            self._greetings[task] = accepted
            task.add_done_callback(self._forget_greeting)

    async def _greet(self, accepted: socket.socket, ssl: SSLContext | None) -> None:
        """Lasts until the peer has spoken HTTP/2, or has been sent away."""
        loop = asyncio.get_running_loop()
        patience = loop.call_later(_GREETING_SECONDS, _hang_up, accepted)
        try:
            _, connection = await loop.connect_accepted_socket(self._connect, accepted, ssl=ssl)
            if accepted.family != socket.AF_UNIX:
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await connection.changed.until(lambda: connection.greeted or connection.closed)
        except OSError as error:
            log.debug("dbgstream: a connection failed as it began: %r", error)
        finally:
            patience.cancel()

    def _forget_greeting(self, task: "asyncio.Task[None]") -> None:
        del self._greetings[task]
        self._changed.notify()

    def _connect(self) -> Connection:
        connection = Connection(self._begin)
        connection.on_change = self._track
        return connection

    def _track(self, connection: Connection) -> None:
        if connection.closed:
            self._connections.discard(connection)
        else:
            self._connections.add(connection)
            if not self._accepting:
                connection.abort()
        self._changed.notify()

    def _begin(self, stream: Stream) -> None:
        handler = self._handlers.get(stream.headers.get(":path", ""))
        if not self._accepting:
            stream.finish(Unavailable("the listener is closing"))
        elif handler is None:
            stream.finish(Unimplemented("no such method"))
        elif len(self._calls) >= limits.STREAMS:
            stream.finish(LimitExceeded(f"the listener is at its stream limit {limits.STREAMS}"))
        else:
            task = tasks.spawn(self._serve(handler, stream), "a call")
            self._calls[task] = stream
            task.add_done_callback(self._forget)

    def _forget(self, task: "asyncio.Task[None]") -> None:
        self._calls.pop(task).close()
        self._changed.notify()

    async def _serve(self, handler: Handler, stream: Stream) -> None:
        try:
            await handler(stream)
        except Error as error:
            stream.finish(error)
        except Exception as error:
            log.exception("%s failed", stream.headers[":path"])
            stream.finish(error)
        else:
            stream.finish()

    def stop_accepting(self) -> None:
        self._accepting = False
        self._listening.close()
        for accepted in self._greetings.values():
            _hang_up(accepted)

    async def wind_down(self, methods: Collection[str], grace: float) -> None:
        """Lets calls of these methods read what has arrived, and waits for them to end."""
        chosen = {task for task, call in self._calls.items() if call.headers[":path"] in methods}
        for task in chosen:
            self._calls[task].interrupt(Unavailable("the listener is closing"))
        await self._changed.until(lambda: self._calls.keys().isdisjoint(chosen), grace)

    async def close(self, grace: float) -> None:
        """Gives calls `grace` seconds to end by themselves, and their last words a moment more."""
        self.stop_accepting()
        try:
            await self._changed.until(lambda: not self._calls, grace)
            for connection in self._connections:
                connection.close_gently()
            await self._changed.until(lambda: not self._connections, grace / 4)
        finally:
            for connection in list(self._connections):
                connection.abort()
            with anyio.CancelScope(shield=True):
                await tasks.stop(*self._calls)
                await self._changed.until(lambda: not (self._connections or self._greetings))


def _hang_up(accepted: socket.socket) -> None:
    """Its transport, which owns it, sees the end of the stream and closes it."""
    with suppress(OSError):
        accepted.shutdown(socket.SHUT_RDWR)


def _remove_if_dead(path: Path) -> None:
    """The socket may be another program's, or a listener's whose lock file was cleaned away."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            path.unlink(missing_ok=True)
        else:
            raise FileExistsError("another program is listening on it")
