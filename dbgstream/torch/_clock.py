"""Turns the steps of one or several optimizers into steps of the job."""

import weakref
from typing import Any


class Clock:
    """A step ends when every optimizer that took part in the last one has stepped again."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._expected: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def running(self) -> bool:
        return bool(self._known)

    def add(self, optimizer: Any) -> None:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._expected.add(optimizer)

    def remove(self, optimizer: Any) -> None:
        self._known.discard(optimizer)
        self._expected.discard(optimizer)

    def overdue(self, optimizer: Any) -> bool:
        """Whether `optimizer` is about to step again, which shows that others are not coming."""
        if optimizer not in self._stepped:
            return False
        self._expected, self._stepped = self._stepped, weakref.WeakSet()
        return True

    def completes_step(self, optimizer: Any) -> bool:
        if optimizer not in self._known:
            return False
        self._stepped.add(optimizer)
        if not self._expected <= self._stepped:
            return False
        self._stepped.clear()
        return True

    def skip(self) -> None:
        self._stepped.clear()
