"""A `Client` as a `Source`, for code that blocks in another thread than the client's loop."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from .._core.errors import RecordingError, Unsupported
from .._core.events import Name, Note, RunInfo, TensorEvent
from .._core.selection import Selection
from .._core.source import Source
from .._core.status import Status
from .._core.vitals import Vitals
from .._query.questions import AskProblems, AskVitals, Question, T
from .._store import Recording
from .client import Client
from .discovery import Member


class LiveSource(Source):
    """A listener's recording, read through blocking calls.

    `beside` is a directory of launches whose readable folders the client reads too.
    """

    def __init__(self, portal: BlockingPortal, client: Client, beside: Path | None = None) -> None:
        self._beside = beside
        self._portal = portal
        self._client = client

    @property
    def members(self) -> list[Member]:
        return self._client._members

    def read_from(self, members: list[Member], folders: list[Path]) -> None:
        """Has queries read the recordings of these listeners, and `folders`, as one."""
        self._client._read_from(members, folders)

    def status(self) -> Status:
        return self._portal.call(self._client.status)

    def runs(self) -> list[RunInfo]:
        return self._portal.call(self._client.runs)

    def problems(self) -> list[str]:
        found = []
        with suppress(Unsupported):  # it keeps nothing, or its release reads only one folder
            found += self.ask(AskProblems(Selection()))
        if self._beside and self._beside.is_dir() and any(self._beside.iterdir()):
            try:
                with Recording(self._beside) as recording:
                    found += recording.problems()
            except RecordingError as error:
                found.append(str(error))
        return list(dict.fromkeys(found))

    def select_vitals(self, selection: Selection) -> list[Vitals]:
        try:
            return self.ask(AskVitals(selection))
        except Unsupported:  # it keeps nothing, or is of a release without vitals
            return []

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
