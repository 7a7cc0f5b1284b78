"""Leaps and steady growth in one series of numbers."""

import statistics
from collections import deque
from dataclasses import dataclass

WARM_UP = 20  # values, before any can be a leap
_WINDOW = 100
_RETURN_WITHIN = 10
_RUNGS = 5


@dataclass(frozen=True)
class Leap:
    step: int
    value: float
    median: float
    highest: float

    @property
    def is_huge(self) -> bool:
        """Too large for a new task or a new term of the loss."""
        return self.value - self.highest > 300 * max(abs(self.highest), self.highest - self.median)


class Range:
    """Finds values far above the recent ones.

    A leap is `factor` times the recent level, `spreads` beyond the recent maximum, and no small
    thing beside the level at the start: a loss near zero is uneven by nature. It is a spike if it
    is huge or ends as abruptly as it began. Otherwise the job has moved on, as to a new stage.
    """

    def __init__(self, factor: float, spreads: float, share_of_start: float) -> None:
        self.start = 0.0  # the magnitude of the first values
        self.leap: Leap | None = None  # until it is known to be a spike or not
        self._factor, self._spreads, self._share_of_start = factor, spreads, share_of_start
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._since: list[float] = []
        self._is_told = False

    @property
    def is_leaping(self) -> bool:
        """Whether the latest value was far out. False once that has become the new level."""
        return self.leap is not None and self._is_far(self._since[-1], self.leap)

    def see(self, step: int, value: float) -> Leap | None:
        """Returns a leap once, when it has proved to be a spike."""
        if self.leap is not None:
            return self._follow(self.leap, value)
        recent = self._recent
        if len(recent) < WARM_UP:
            self.start += (abs(value) - self.start) / (len(recent) + 1)
        elif value > recent[-1] and value > self._share_of_start * self.start:
            highest = max(recent)
            if value > highest:
                leap = Leap(step, value, statistics.median(recent), highest)
                if self._is_far(value, leap):
                    self.leap, self._since, self._is_told = leap, [value], leap.is_huge
                    return leap if leap.is_huge else None
        recent.append(value)
        return None

    def _is_far(self, value: float, leap: Leap) -> bool:
        is_beyond_spread = value - leap.highest > self._spreads * (leap.highest - leap.median)
        return is_beyond_spread and value - leap.median > self._factor * abs(leap.median) > 0

    def _follow(self, leap: Leap, value: float) -> Leap | None:
        last = self._since[-1]
        if (
            value - leap.highest < (last - leap.highest) / 4
            and last > (leap.value + leap.highest) / 2
        ):
            self.leap = None
            self._recent.append(value)
            return None if self._is_told else leap
        self._since.append(value)
        if len(self._since) > _RETURN_WITHIN or value <= leap.highest:
            self._recent.extend(self._since)
            self.leap = None
        return None


class Growth:
    """Counts the times that a magnitude has doubled without falling back. One jump counts once."""

    def __init__(self) -> None:
        self.step, self.base = 0, 0.0  # where the climb began
        self.rungs = 0
        self._rung = 0.0

    def see(self, step: int, size: float) -> None:
        if not self.base or size < self._rung / 3 or size < self.base:
            self.step, self.base, self._rung, self.rungs = step, size, size, 0
        elif size >= 2 * self._rung:
            self._rung = size
            self.rungs += 1

    def has_passed(self, size: float, floor: float) -> bool:
        return self.rungs >= _RUNGS and size >= max(100 * self.base, floor)


class Task:
    """The losses and gradient norms of backward passes that are alike."""

    def __init__(self) -> None:
        self.loss = Range(factor=3, spreads=6, share_of_start=0.5)
        # Healthy gradient norms have a much heavier tail.
        self.gradient = Range(factor=20, spreads=20, share_of_start=5)
        self.growth = Growth()
        self.level = 0.0  # the median of the last few losses' magnitudes
        self._last: deque[float] = deque(maxlen=5)
        self._first = 0.0

    @property
    def has_learned(self) -> bool:
        return self.level < self._first / 5

    def diverges(self, step: int, loss: float) -> bool:
        """Returns and values in reinforcement learning rightly grow from about 0 to hundreds."""
        self._last.append(abs(loss))
        self.level = sorted(self._last)[len(self._last) // 2]
        if len(self._last) < 5:
            self._first = self.level
        self.growth.see(step, self.level)
        return self.growth.has_passed(self.level, max(30 * self._first, 1000))
