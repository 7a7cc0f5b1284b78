"""Which taps wait for delivery because they hold a NaN: a crash often comes right after one.

Costs are bounded by shares of the job's time. Only the first NaN of a series waits, so that a
tensor which always has one does not use up the share of one that has just gone bad.
"""

import time

from .._core.dtypes import Array
from .._wire.native.entries import STATS, Header
from .._wire.native.ring import SMALLEST
from .gates import Key
from .sample import Sample

_SERIES_SECONDS = 1.0
_STEP_SECONDS = 0.5
_WAITING_SHARE = 0.005
_LARGEST_SCAN = 1 << 24  # elements
_SMALL_SCANS_A_SECOND = 10_000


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

    def spend(self, seconds: float) -> None:
        self._left = self.left() - seconds


def _has_nan(array: Array) -> bool:
    largest = array.item(array.argmax() if array.ndim else 0)  # NaN wins, and gives no warning
    return bool(largest != largest)


class NanRush:
    def __init__(self) -> None:
        self._scanning = _Budget(burst=0.01, share=0.01)
        self._waiting = _Budget(burst=2, share=_WAITING_SHARE)
        # Once a NaN has spread, a step has hundreds. They must leave time for later steps.
        self._step, self._waiting_in_step = -1, _Budget(_STEP_SECONDS, _WAITING_SHARE)
        self._small_scans = 0
        # Between these wall times, the short path searches only scalars.
        self.rest_from = self.rest_to = 0.0

    def finds_in(self, sample: Sample, header: Header) -> bool:
        """Whether what was queued has a NaN. A large value is passed over if there is no time."""
        if header.form == STATS:
            stats = sample.stats()
            return stats is not None and stats.nan > 0
        array = sample.array() if "float" in header.dtype or "complex" in header.dtype else None
        if array is None or not 0 < array.size <= _LARGEST_SCAN:
            return False
        if array.nbytes < SMALLEST:
            return _has_nan(array)
        if self._scanning.left() <= 0:
            return False
        started = time.thread_time()
        has_nan = _has_nan(array)
        self._scanning.spend(time.thread_time() - started)
        return has_nan

    def finds_in_small(self, array: Array) -> bool:
        """For the short path, where a search is a fifth of the tap. Its caller keeps the rests."""
        self._small_scans += 1
        if self._small_scans >= _SMALL_SCANS_A_SECOND:
            now = time.time()
            if not self.rest_from <= now < self.rest_to:  # scalars do not make a rest longer
                self.rest_from, self.rest_to = now, max(self.rest_from, self.rest_to) + 1
            self._small_scans = 0
        return _has_nan(array)

    def patience(self, key: Key, step: int) -> float:
        """The seconds that this NaN may wait. After any but 0, call `waited`."""
        now = time.monotonic()
        seconds = 0.0
        if now - key.nan_time > _SERIES_SECONDS:
            seconds = self._waiting.left()
        elif step > key.nan_step + 1:  # it may come and go all the time: that gets only half
            seconds = self._waiting.left() - self._waiting.burst / 2
        if seconds > 0:
            if step != self._step:
                self._step, self._waiting_in_step = step, _Budget(_STEP_SECONDS, _WAITING_SHARE)
            seconds = min(seconds, self._waiting_in_step.left())
        if seconds > 0.002:  # less would not get it out
            return seconds
        key.nan_time, key.nan_step = now, step
        return 0.0

    def waited(self, key: Key, step: int, since: float) -> None:
        key.nan_time, key.nan_step = time.monotonic(), step
        self._waiting.spend(key.nan_time - since)
        self._waiting_in_step.spend(key.nan_time - since)
