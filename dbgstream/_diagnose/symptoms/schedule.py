"""When the layers are sampled.

The first samples come at fixed steps, so that a short job is judged alike on any machine. Later
ones take a fixed share of the job's time. A change or a suspicion buys a few more.
"""

_FIRST = frozenset((0, 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256))
LAST_FIXED_SAMPLE = max(_FIRST)
_SHARE_OF_TIME = 0.004
_SHORTEST_GAP = 16
_EXTRA_GAP = 4
_MOST_EXTRA = 16
_STEPS_FOR_AN_EXTRA = 500


def is_milestone(age: int) -> bool:
    """The same on every rank."""
    return age in _FIRST or age in (384, 512, 768) or not age % 1000


class Schedule:
    def __init__(self) -> None:
        self._last = 0
        self._seconds = 0.0  # of training, since the last sample
        self._cost = 0.0
        self._extra = float(_MOST_EXTRA)

    def spent(self, seconds: float) -> None:
        """On the latest sample."""
        self._cost = seconds

    def is_due(self, age: int, step_seconds: float, is_wanted: bool) -> bool:
        """Asked once before each step."""
        self._seconds += step_seconds
        self._extra = min(self._extra + 1 / _STEPS_FOR_AN_EXTRA, _MOST_EXTRA)
        gap = age - self._last
        is_affordable = gap >= _SHORTEST_GAP and self._seconds * _SHARE_OF_TIME >= self._cost
        if age not in _FIRST and not (is_affordable and age > LAST_FIXED_SAMPLE):
            if not is_wanted or gap < _EXTRA_GAP or self._extra < 1:
                return False
            self._extra -= 1
        self._last, self._seconds = age, 0.0
        return True
