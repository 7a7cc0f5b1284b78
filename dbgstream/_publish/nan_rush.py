"""Which taps wait for delivery because they hold a NaN: a crash often comes right after one.

Costs are bounded by shares of the job's time. Only the first NaN of a series waits, so that a
tensor which always has one does not use up the share of one that has just gone bad.
"""

import time

from .._core.dtypes import Array
from .._wire.native.ring import SMALLEST
from .gates import Key

_SERIES_SECONDS = 1.0
_LARGEST_SCAN = 1 << 24  # elements


class _Budget:
    """Seconds to spend: at most `burst` at once, and `share` of the time in the long run."""

    def __init__(self, burst: float, share: float) -> None:
        self.burst, self._share = burst, share
        self._left, self._time = burst, time.monotonic()

    def left(self) -> float:
        now = time.monotonic()
        self._left = min(self._left + (now - self._time) * self._share, self.burst)
        self._time = now
        return self._left

    def spend(self, since: float) -> None:
        self._left = self.left() - (time.monotonic() - since)


class NanRush:
    def __init__(self) -> None:
        self._scanning = _Budget(burst=0.01, share=0.01)
        self._waiting = _Budget(burst=0.5, share=0.005)

    def finds_nan(self, array: Array) -> bool:
        """Looks through a float array. A large one is passed over if there is no time for it."""
        is_large = array.nbytes >= SMALLEST
        if (
            not array.size
            or array.size > _LARGEST_SCAN
            or (is_large and self._scanning.left() <= 0)
        ):
            return False
        started = time.monotonic()
        largest = array.item(array.argmax())  # NaN wins, in one pass and with no warning
        if is_large:
            self._scanning.spend(started)
        return bool(largest != largest)

    def patience(self, key: Key, step: int) -> float:
        """The seconds that this NaN may wait. After any but 0, call `waited`."""
        now = time.monotonic()
        seconds = 0.0
        if now - key.nan_time > _SERIES_SECONDS:
            seconds = self._waiting.left()
        elif step > key.nan_step + 1:  # it may come and go all the time: that gets only half
            seconds = self._waiting.left() - self._waiting.burst / 2
        if seconds > 0.002:  # less would not get it out
            return seconds
        key.nan_time, key.nan_step = now, step
        return 0.0

    def waited(self, key: Key, step: int, since: float) -> None:
        key.nan_time, key.nan_step = time.monotonic(), step
        self._waiting.spend(since)
