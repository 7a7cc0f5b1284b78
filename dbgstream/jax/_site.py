"""The host's half of a tap."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from .._publish import SyncPublisher

SHUT = -1

# By publisher, name and slot: the step of the last call, and its number within that step.
_calls: WeakKeyDictionary[SyncPublisher, dict[tuple[str, int], tuple[int, int]]] = (
    WeakKeyDictionary()
)


@dataclass(frozen=True)
class Site:
    """Equal for equal names, so that JAX's caches of traced and compiled code keep working."""

    name: str
    dbg: SyncPublisher

    def count_call(self, slot: int) -> int:
        calls, step = _calls.setdefault(self.dbg, {}), self.dbg.current_step
        last_step, last = calls.get((self.name, slot), (None, 0))
        # Compiled code holds the number in 32 bits.
        number = (last + 1) % (1 << 31) if last_step == step else 0
        calls[self.name, slot] = step, number
        return number

    def ask(self, slot: int) -> int:
        """The number of this call within the step, or SHUT if nobody wants it."""
        number = self.count_call(slot)
        return number if self.dbg.is_open(self.name, slot) else SHUT

    def tap(self, value: Any) -> Any:
        return self.dbg.tap(self.name, value, iteration=self.count_call(0))
