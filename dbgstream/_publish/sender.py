"""The coroutine that serves one URL for a publisher's whole life, reconnecting as needed."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

import anyio

from .._core import limits
from .._core.errors import Error, Unavailable, Unsupported
from .._wire.addresses import token_for
from .._wire.grpc.connection import Channel, Connection, backoff, connect
from .._wire.grpc.statuses import Unimplemented
from .._wire.native.ring import Ring
from .link import Link
from .session import HANDSHAKE_SECONDS
from .transports.files import FileSession
from .transports.native import NativeSession
from .transports.tfdbg import TfdbgSession

log = logging.getLogger("dbgstream")
_LARGEST_RING = 512 * limits.MIB


async def serve(link: Link, lingers: bool) -> None:
    """Lasts until it is cancelled. A failure is logged, and spares the other URLs."""
    try:
        await _serve(link, lingers)
    except Exception as error:
        log.exception("dbgstream: nothing more can be sent to %s", link.address.url)
        link.disconnect()
        link.fail(Unsupported(f"its sender failed: {error!r}"))


async def _serve(link: Link, lingers: bool) -> None:
    if link.address.scheme == "file":
        await FileSession(link).run()
        return
    if link.options.shared_memory and link.address.is_local and link.options.protocol != "tfdbg":
        with suppress(OSError):  # the socket carries everything
            link.ring = Ring(min(2 * link.options.max_bytes, _LARGEST_RING))
    try:
        delays = backoff()
        while True:
            started = time.monotonic()
            try:
                await _connect_once(link, lingers)
            except Error as error:
                link.fail(error)
            except Exception as error:
                log.exception("dbgstream: the sender for %s failed", link.address.url)
                link.fail(Unavailable(repr(error)))
            finally:
                link.disconnect()
            if time.monotonic() - started > 1:
                delays = backoff()
            await asyncio.sleep(next(delays))
    finally:
        if link.ring:
            link.ring.close()


async def _dial(link: Link) -> Connection:
    token = token_for(link.address, link.options.token)
    with anyio.move_on_after(HANDSHAKE_SECONDS):
        return await connect(link.address, link.options.ssl, token)
    raise Unavailable(f"{link.address.target} did not answer")


async def _connect_once(link: Link, lingers: bool) -> None:
    with await _dial(link) as connection:
        if link.options.protocol != "tfdbg":
            try:
                with Channel(connection, partial(_dial, link)) as control:
                    await NativeSession(link, control, lingers).run(partial(_dial, link))
            except Unimplemented:
                if link.options.protocol == "native":
                    raise Unimplemented("the listener does not speak the native protocol") from None
        await TfdbgSession(link, connection).run()
