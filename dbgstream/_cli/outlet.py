"""Output that cannot hold up the event loop, however slow or closed the terminal is."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import TextIO

from .._core.limits import MIB
from .terminal import safe

_MAX_BYTES = 64 * MIB
_ENTRY_BYTES = 2048  # charged for each entry, beside the tensor that it keeps alive
_CLOSE_SECONDS = 2.0


class Outlet:
    """A bounded queue of text, made and written by a thread of its own.

    `skipped` makes the line that stands for entries that did not fit.
    """

    def __init__(self, stream: TextIO, skipped: Callable[[int], str]) -> None:
        self._stream = stream
        self._skipped_line = skipped
        self._queue: deque[tuple[Callable[[], str], int, int]] = deque()
        self._changed = threading.Condition()
        self._bytes = self._skipped = self._untold = 0
        self._closed = False
        # A daemon, since a write to a stopped terminal cannot be interrupted.
        self._thread = threading.Thread(target=self._drain, name="dbgstream-output", daemon=True)

    def start(self, heading: str | None = None) -> None:
        """Begins to write: `heading` first, then whatever was offered so far."""
        if heading is not None:
            self._queue.appendleft((lambda: heading, 0, 0))
            self._untold += 1
        self._thread.start()

    def offer(self, make_text: Callable[[], str], size: int = 0) -> None:
        size += _ENTRY_BYTES
        with self._changed:
            if self._closed:
                return
            self._untold += 1
            if self._queue and self._bytes + size > _MAX_BYTES:
                self._skipped += 1
                return
            self._queue.append((make_text, size, self._skipped))
            self._bytes += size
            self._skipped = 0
            self._changed.notify()

    def close(self) -> int:
        """Waits briefly for what is queued. Returns how many entries its reader never heard of."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)
        return self._untold

    def _drain(self) -> None:
        make_text: Callable[[], str] | None
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._queue or self._skipped or self._closed)
                    if self._queue:
                        make_text, size, skipped = self._queue.popleft()
                        self._bytes -= size
                    elif self._skipped:
                        make_text, skipped, self._skipped = None, self._skipped, 0
                    else:
                        return
                if skipped:
                    self._write(self._skipped_line(skipped))
                if make_text:
                    self._write(make_text())
                with self._changed:
                    self._untold -= skipped + bool(make_text)
        except OSError:  # nobody reads any more
            with self._changed:
                self._closed, self._untold = True, 0
                self._queue.clear()

    def _write(self, text: str) -> None:
        # Not through the stream: a thread stuck in it holds a lock that Python needs at exit.
        data = f"{text}\n".encode(self._stream.encoding, "backslashreplace")
        while data:
            data = data[os.write(self._stream.fileno(), data) :]


class OutletHandler(logging.Handler):
    def __init__(self, outlet: Outlet) -> None:
        super().__init__()
        self._outlet = outlet

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        # Only a traceback may span lines: a name must not pass for a log entry.
        text = "\n".join(map(safe, text.split("\n"))) if record.exc_info else safe(text)
        self._outlet.offer(lambda: text, len(text))
