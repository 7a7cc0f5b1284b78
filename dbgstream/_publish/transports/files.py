"""A `file://` URL: always connected, never gated, and written by a thread of its own."""

import threading

import anyio

from ..._core.errors import RecordingError
from ..._core.events import TensorEvent
from ..._core.rules import VALUES, Gate, Trigger
from ..._wire.native.entries import Entry, from_entry
from ..._wire.tfdbg.dump import DumpWriter
from ..._wire.tfdbg.encoding import check_sendable
from ..link import Link
from ..session import Session

_OPEN = Gate([Trigger(VALUES)])
_LAST_FILE_SECONDS = 0.5


class FileSession(Session):
    wants_every_run = flushes_midway = has_rules = True

    def __init__(self, link: Link) -> None:
        self._link = link
        self._writer = DumpWriter(link.address.path, link.options.max_file_bytes)
        self._work = threading.Event()
        self._stopping = self._stopped = False

    def gate(self, name: str, slot: int, op: str) -> Gate:
        return _OPEN

    def check(self, entry: Entry) -> None:
        event = from_entry(entry)
        assert isinstance(event, TensorEvent)
        check_sendable(event, chunked=False)

    async def run(self) -> None:
        # A daemon, and not a pool's worker: a hung file system must not hold up the exit.
        thread = threading.Thread(target=self._write_all, name="dbgstream-files", daemon=True)
        self._link.outbox.wake = self._work.set
        thread.start()
        self._link.connect(self)
        try:
            await anyio.sleep_forever()
        finally:
            self._stopping = True
            self._work.set()
            with anyio.CancelScope(shield=True):
                if await self._link.changed.until(lambda: self._stopped, _LAST_FILE_SECONDS):
                    thread.join()

    def _write_all(self) -> None:
        link = self._link
        while not self._stopping:
            parcel = link.outbox.take()
            if parcel is None:
                self._work.wait()
                self._work.clear()
                continue
            for entry in map(Entry._make, parcel.entries):
                if self._stopping:
                    break
                self._write(entry)
                link.outbox.acknowledge(entry.seq)
            link.on_loop(link.changed.notify)
        self._stopped = True
        link.on_loop(link.changed.notify)

    def _write(self, entry: Entry) -> None:
        link = self._link
        try:
            item = from_entry(entry)
            if isinstance(item, TensorEvent):
                item.run, item.rank = link.options.run, link.options.rank
            self._writer.write(item)
        except Exception as error:  # whatever it is, this thread must go on emptying the queue
            reason = error.strerror if isinstance(error, OSError) else str(error)
            link.failure = RecordingError(reason)  # for `Undelivered` to name
            link.warn(f"dropping tensors for {link.address.url}: {reason}")
            link.outbox.write_off(entry.seq, entry.seq)
