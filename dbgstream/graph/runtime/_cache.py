"""Things that are slow to make, such as plans and sessions: made off the event loop, and kept."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class _Entry(NamedTuple, Generic[T]):
    future: "Future[T]"
    cost: int


class Cache(Generic[T]):
    """Keeps the latest used values whose costs fit `budget`. A failure is not kept.

    Values are made one at a time, each in a thread of its own. So those who wait for one hold no
    worker of the event loop, and whoever finds a value ready waits for nothing.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: dict[Hashable, _Entry[T]] = {}  # the latest used is last
        self._making = threading.Lock()

    async def get(self, key: Hashable, make: Callable[[], T], cost: int = 1) -> T:
        entry = self._entries.pop(key, None)
        if entry is None or (entry.future.done() and entry.future.exception()):
            entry = _Entry(Future(), cost)
            entry.future.set_running_or_notify_cancel()  # so that one waiter cannot cancel it
            arguments = make, entry.future, self._make_room(cost)
            thread = threading.Thread(None, self._make, "dbgstream-build", arguments)
            contextvars.Context().run(thread.start)  # the value belongs to no request
        self._entries[key] = entry
        if entry.future.done():
            return entry.future.result()
        return await asyncio.wrap_future(entry.future)

    def _make_room(self, cost: int) -> list[_Entry[T]]:
        evicted = []
        excess = cost + sum(entry.cost for entry in self._entries.values()) - self._budget
        while excess > 0 and self._entries:
            evicted.append(self._entries.pop(next(iter(self._entries))))
            excess -= evicted[-1].cost
        return evicted

    def _make(self, make: Callable[[], T], future: "Future[T]", evicted: list[_Entry[T]]) -> None:
        with self._making:
            while evicted:  # freeing is slow too
                evicted.pop()
                time.sleep(0.001)
            try:
                future.set_result(make())
            except BaseException as error:
                future.set_exception(error)
