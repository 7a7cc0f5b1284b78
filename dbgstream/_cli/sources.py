"""Where a command gets its data: a live listener, or recordings."""

import functools
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from pathlib import Path
from ssl import SSLCertVerificationError
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from .._core.errors import InvalidArgument, Unauthorized, Unavailable
from .._core.events import Name, Note, RunInfo, TensorEvent
from .._core.selection import Selection
from .._core.source import Source
from .._core.status import Status
from .._query.questions import Question
from .terminal import warn

if TYPE_CHECKING:
    from .._listen import Client

T = TypeVar("T")

# Where `dbgstream run` records unless it is told otherwise.
RUNS = Path("dbgstream-runs")


@asynccontextmanager
async def connect(url: str | None, token: str | None) -> AsyncIterator["Client"]:
    """A client whose failure to connect says what to do about it."""
    from .._listen import Client

    async with AsyncExitStack() as stack:
        try:
            client = await stack.enter_async_context(Client(url, token=token))
        except Unavailable as error:
            if isinstance(error.__cause__, SSLCertVerificationError):
                error.add_note("To trust a private authority, name its file in SSL_CERT_FILE.")
            else:
                error.add_note(
                    "Start a listener with `dbgstream serve`, or name another with --url."
                )
            raise
        except Unauthorized as error:
            error.add_note("Set DBGSTREAM_TOKEN to the listener's token, or pass --token.")
            raise
        yield client


@contextmanager
def open_source(
    records: Sequence[Path] | None, url: str | None, token: str | None, *, fall_back: bool = True
) -> Iterator[Source]:
    """The recordings if there are any, else the listener at `url`.

    If none was named and none is running, it can `fall_back` on what `run` recorded here.
    """
    from .._store import Recording

    if records and url:
        raise InvalidArgument("give either --record or --url, not both")
    with ExitStack() as stack:
        if records:
            yield stack.enter_context(Recording(*records))
            return
        portal = stack.enter_context(start_blocking_portal())
        source: Source
        try:
            source = LiveSource(portal, stack.enter_context(entered(portal, connect(url, token))))
        except Unavailable as error:
            if not (fall_back and RUNS.is_dir()) or url or os.environ.get("DBGSTREAM_URL"):
                directory = RUNS if RUNS.is_dir() else "DIR"
                error.add_note(f"To read a recording instead, pass --record {directory}")
                raise
            warn(f"No listener is running; reading {RUNS}.")
            source = stack.enter_context(Recording(RUNS))
        yield source


@contextmanager
def entered(portal: BlockingPortal, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """`async with`, from the main thread, whose exceptions (Ctrl-C too) stay out of the loop."""
    wrapped = portal.wrap_async_context_manager(manager)
    value = wrapped.__enter__()
    try:
        yield value
    finally:
        wrapped.__exit__(None, None, None)


class LiveSource(Source):
    """A listener's recording, read through blocking calls."""

    def __init__(self, portal: BlockingPortal, client: "Client") -> None:
        self._portal = portal
        self._client = client

    def status(self) -> Status:
        return self._portal.call(self._client.status)

    def runs(self) -> list[RunInfo]:
        return self._portal.call(self._client.runs)

    def names(self, pattern: str = "*", **filters: Any) -> list[Name]:
        return self._portal.call(functools.partial(self._client.names, pattern, **filters))

    def notes(self, kind: str | None = None, **filters: Any) -> list[Note]:
        return self._portal.call(functools.partial(self._client.notes, kind, **filters))

    def ask(self, question: Question[T]) -> T:
        return self._portal.call(self._client._ask, question)

    def select(self, selection: Selection) -> Iterator[TensorEvent]:
        # Crossing threads is slow, so small events cross many at a time.
        ahead = 1 if selection.values else 512
        send, receive = anyio.create_memory_object_stream[TensorEvent](ahead)
        reader = self._portal.start_task_soon(self._read, send, selection)
        with receive:
            try:
                while batch := self._portal.call(_take_all, receive):
                    yield from batch
                reader.result()
            finally:
                # An abandoned iterator may be collected after the portal has stopped.
                with suppress(RuntimeError):
                    reader.cancel()

    async def _read(self, send: MemoryObjectSendStream[TensorEvent], selection: Selection) -> None:
        with send:
            async for event in self._client._select(selection):
                await send.send(event)


async def _take_all(receive: MemoryObjectReceiveStream[TensorEvent]) -> list[TensorEvent]:
    batch = []
    with suppress(anyio.EndOfStream, anyio.WouldBlock):
        batch.append(await receive.receive())
        while True:
            batch.append(receive.receive_nowait())
    return batch
