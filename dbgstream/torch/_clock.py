"""Turns the steps of one or several optimizers into steps of the job."""

import weakref
from typing import Any

from ._leaves import version_of
from ._sites import Slot


class Clock:
    """A step ends when every optimizer that took part in the last one has stepped again."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._expected: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self.guesses = False  # the job cannot call `step()`, and may use no optimizer
        self._has_ticked = False
        self._versions: list[int] | None = None  # of the weights, after the last backward pass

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
        if optimizer in self._known:  # its closure may run the model on changed weights
            self._has_ticked, self._versions = True, None
        if optimizer not in self._stepped:
            return False
        self._expected, self._stepped = self._stepped, weakref.WeakSet()
        return True

    def completes_step(self, optimizer: Any) -> bool:
        if optimizer not in self._known:
            return False
        self._has_ticked, self._versions = True, None
        self._stepped.add(optimizer)
        if not self._expected <= self._stepped:
            return False
        self._stepped.clear()
        return True

    def skip(self) -> None:
        self._has_ticked, self._versions = True, None
        self._stepped.clear()

    def gradients_computed(self, slots: list[Slot]) -> None:
        if self.guesses and not self._has_ticked:
            self._versions = _versions_of(slots)

    def was_updated_by_hand(self, slots: list[Slot]) -> bool:
        """Asked as a forward pass begins."""
        before, self._versions = self._versions, None
        if before is None:
            return False
        # A write through `.data` leaves no trace, but with no optimizer there is no other way.
        now = _versions_of(slots)
        return not self.running or (len(now) == len(before) and now != before)


def _versions_of(slots: list[Slot]) -> list[int]:
    return [version_of(weight) for slot in slots if (weight := slot.get()) is not None]
