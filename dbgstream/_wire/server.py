"""A gRPC server that owns its connections and the task of every call."""

import asyncio
import errno
import fcntl
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from ssl import SSLContext

from .._core import limits
from .._core.errors import Error, LimitExceeded, Unavailable
from . import forks, tasks
from .addresses import Address, default_socket
from .connection import Connection
from .stream import Stream, Unimplemented

log = logging.getLogger("dbgstream")

Handler = Callable[[Stream], Awaitable[None]]
_BACKLOG = 1024


class Server:
    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        self._listening = ExitStack()
        self._accepting = True
        self._connections: set[Connection] = set()
        self._calls: dict[asyncio.Task[None], Stream] = {}
        self._changed = tasks.Signal()

    async def listen_tcp(self, host: str, port: int, ssl: SSLContext | None) -> int:
        """Returns the port."""
        if ssl:
            ssl.set_alpn_protocols(["h2"])
        loop = asyncio.get_running_loop()
        try:
            server = await loop.create_server(self._connect, host, port, ssl=ssl, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            reason = f"port {port} is already in use" if taken else error
            target = Address("grpc", host, port).target
            raise Unavailable(f"cannot listen on {target}: {reason}") from error
        self._own(server)
        return int(server.sockets[0].getsockname()[1])

    async def listen_unix(self, path: Path) -> None:
        try:
            bound = self._bind(path)
        except OSError as error:
            taken = isinstance(error, BlockingIOError)
            reason = "another listener is using it" if taken else error.strerror or error
            raise Unavailable(f"cannot listen on {path}: {reason}") from error
        loop = asyncio.get_running_loop()
        self._own(await loop.create_unix_server(self._connect, sock=bound, backlog=_BACKLOG))

    def _bind(self, path: Path) -> socket.socket:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path == default_socket() and path.parent.stat().st_uid != os.getuid():
            raise PermissionError("its directory belongs to another user")
        if path.exists() and not path.is_socket():
            raise FileExistsError("it exists and is not a socket")
        # The lock tells a live listener from the socket that a killed one left.
        descriptor = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        lock = self._listening.enter_context(os.fdopen(descriptor, "wb"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        forks.not_for_children.add(lock)
        self._listening.callback(forks.not_for_children.discard, lock)
        path.unlink(missing_ok=True)
        bound = self._listening.enter_context(socket.socket(socket.AF_UNIX))
        bound.bind(str(path))
        self._listening.callback(path.unlink, missing_ok=True)
        path.chmod(0o600)  # nobody can connect before `listen`
        return bound

    def _own(self, server: asyncio.Server) -> None:
        forks.not_for_children.update(server.sockets)
        self._listening.callback(forks.not_for_children.difference_update, server.sockets)
        self._listening.callback(server.close)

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
            task = asyncio.create_task(self._serve(handler, stream))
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
            await tasks.stop(*self._calls)
            await self._changed.until(lambda: not self._connections)
