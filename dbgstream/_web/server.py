"""Runs uvicorn as a guest on the listener's event loop."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlencode

import anyio
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from .._core.errors import InvalidArgument, Unavailable
from .._core.events import check_index
from .._core.paths import StrPath
from .._listen import Listener
from .._listen.viewer import Viewer
from .._store import Recording
from .._wire.addresses import Address, is_loopback
from .app import make_app

_CONNECTIONS = 512


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Logging belongs to the host program."""


class _Unlogged(H11Protocol):
    """An access log would hold the token of every link."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.access_log = False


@asynccontextmanager
async def serve_page(
    listener: Listener,
    host: str = "127.0.0.1",
    port: int = 6065,
    *,
    certfile: StrPath | None = None,
    keyfile: StrPath | None = None,
    record: StrPath | None = None,
) -> AsyncIterator[str]:
    """Serves the page of an open listener, and yields its link with the token.

    Raises `Unavailable` if the port is taken. Leaving releases the jobs that tabs have paused.
    Once it has ended, the page sends its user to `record`, or else to the listener's recording.
    """
    host = host.strip().removeprefix("[").removesuffix("]") or "0.0.0.0"
    with await _bind(host, check_index("the page's port", port, bits=16)) as bound:
        address, port = bound.getsockname()[:2]
        config = _Config(
            make_app(listener, is_loopback(address), record),
            http=_Unlogged,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            ssl_certfile=certfile,
            ssl_keyfile=keyfile,
            limit_concurrency=_CONNECTIONS,
            timeout_graceful_shutdown=5,
        )
        try:
            config.load()
        except OSError as error:
            raise InvalidArgument(f"cannot use the certificate {certfile}: {error}") from None
        shown = socket.gethostname() if address in ("0.0.0.0", "::") else host
        page = Address("https" if certfile else "http", shown, port)
        # Not `Server.serve`, which takes over SIGINT and SIGTERM.
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([bound])
        try:
            yield f"{page.url}/?{urlencode({'token': listener.token})}"
        finally:
            # A session never ends by itself, so waiting for responses to finish is no use.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            with anyio.CancelScope(shield=True):
                await server.shutdown()


@asynccontextmanager
async def serve_recording(recording: Recording, port: int = 6065) -> AsyncIterator[str]:
    """Serves a read-only page on loopback, and yields its link. A job may still be writing."""
    async with Viewer(recording) as viewer, serve_page(viewer, port=port) as link:
        yield link


async def _bind(host: str, port: int) -> socket.socket:
    try:
        found = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        bound = socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Unavailable(f"cannot serve the page on {host} port {port}: {reason}") from None
    # Connections inherit this. asyncio sets it only on sockets that name their protocol, and
    # without it every answer waits 40 ms between its headers and its body.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound
