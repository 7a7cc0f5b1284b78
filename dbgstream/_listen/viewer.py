"""A listener that no job can reach: it answers queries about a recording, and writes nothing."""

from contextlib import suppress
from dataclasses import replace
from typing import Self

from .._core.status import Status
from .._store import Recording, index
from .._store.recording import folders_of
from .._wire.addresses import new_token
from .listener import Listener


class Viewer(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(token=new_token())
        self._recording = recording

    async def __aenter__(self) -> Self:
        self._is_open = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_open = False
        await self._readers.close()

    async def status(self) -> Status:
        return replace(await super().status(), urls=())


def last_written(recording: Recording) -> float:
    """With no job to ask, this is what tells that a recording has grown."""
    times = [0.0]
    for folder in folders_of(recording):
        for path in folder.glob(f"{index.FILE_NAME}*"):
            # Readers touch the shared memory, and may leave an empty log.
            with suppress(OSError):
                if not path.name.endswith("-shm") and (found := path.stat()).st_size:
                    times.append(found.st_mtime)
    return max(times)
