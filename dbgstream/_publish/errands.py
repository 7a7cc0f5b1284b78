"""Work that the senders' loop hands to a job's thread while that thread waits."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class Errands:
    """Made in the job's thread, since autograd's modes and a GPU's stream belong to a thread."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    async def run(self, function: Callable[[], T]) -> T:
        """Calls `function` in the job's thread. Cancelled before it has begun, it never runs."""
        if threading.get_ident() == self._thread:
            return function()
        result: Future[T] = Future()

        def errand() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(error)

        self._queue.put(errand)
        return await asyncio.wrap_future(result)

    def serve(self, is_done: Callable[[], object], timeout: float | None = None) -> None:
        """Runs errands until `is_done`, which is asked again after each and after `wake`."""
        started = time.monotonic()
        while not is_done():
            left = None
            if timeout is not None:
                left = min(started + timeout - time.monotonic(), threading.TIMEOUT_MAX)
            try:
                errand = self._queue.get(timeout=None if left is None else max(left, 0))
            except Empty:
                return
            errand()
            if left is not None and left <= 0:
                return

    def wake(self) -> None:
        self._queue.put(lambda: None)
