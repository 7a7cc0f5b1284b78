"""A subscriber's buffer, bounded in bytes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, Self

from .._core import arrays, limits
from .._core.errors import Error, Lagged
from .._core.events import TensorEvent
from .._core.patterns import matcher
from .._core.rules import ActiveRule, Rule, Trigger, selects_job, selects_output
from .._wire.tasks import Signal

OnFull = Literal["raise", "drop", "wait"]
# What an event's Python objects take.
OVERHEAD = 512


def weigh(events: Sequence[TensorEvent]) -> list[int]:
    return [
        OVERHEAD
        if event.value is None
        else OVERHEAD
        + (arrays.stored_size(event.value) if event.dtype == "string" else event.value.nbytes)
        for event in events
    ]


def next_page(events: Iterator[TensorEvent]) -> list[TensorEvent]:
    """About 1 MiB of them, so that a reading thread is not called for each."""
    page, size = [], 0
    for event in events:
        page.append(event)
        size += weigh([event])[0]
        if size > limits.MIB:
            break
    return page


def selector(rule: Rule) -> Callable[[TensorEvent], bool]:
    matches, trigger = lru_cache(1 << 14)(matcher(rule.pattern)), Trigger.of(rule)
    return lambda event: (
        matches(event.name)
        and selects_output(rule, event)
        and selects_job(rule, event.run, event.rank)
        and trigger.fires(event.step, lambda: event.stats, event.request)
    )


class Subscription:
    """An async iterator of `TensorEvent`. What it has buffered can be read after it has ended."""

    def __init__(self, wanted: Rule, max_bytes: int, on_full: OnFull, room: Signal) -> None:
        self.rule: ActiveRule | None = None
        """The rule that opens gates while it lasts, if `mode` was given."""
        self.dropped = 0
        """Events lost to a full buffer, with `on_full="drop"`."""
        self._selects = None if wanted == Rule("*", wanted.mode) else selector(wanted)
        self._max_bytes, self._on_full, self._room = max_bytes, on_full, room
        self._events: deque[TensorEvent] = deque()
        self._sizes: deque[int] = deque()
        self._bytes = 0
        self._ended = False
        self._error: Error | None = None
        self._changed = Signal()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TensorEvent:
        while not self._events:
            if self._error:
                raise self._error
            if self._ended:
                raise StopAsyncIteration
            await self._changed.wait()
        was_full = self._bytes >= self._max_bytes
        self._bytes -= self._sizes.popleft()
        if was_full:
            self._room.notify()
        return self._events.popleft()

    async def _take(self, size: int) -> list[TensorEvent]:
        """At least one event, and about `size` bytes if they are there. Empty at the end."""
        events = [first] if (first := await anext(self, None)) else []
        goal = self._bytes - size
        while self._events and self._bytes > goal:
            events.append(await anext(self))
        return events

    @property
    def _holds_back(self) -> bool:
        return self._on_full == "wait" and self._bytes >= self._max_bytes and not self._ended

    def _push(self, events: Sequence[TensorEvent], sizes: Sequence[int]) -> None:
        if self._ended:
            return
        if self._selects is None and self._bytes + (total := sum(sizes)) <= self._max_bytes:
            self._events.extend(events)
            self._sizes.extend(sizes)
            self._bytes += total
        else:
            for event, size in zip(events, sizes, strict=True):
                if not self._ended and (self._selects is None or self._selects(event)):
                    self._push_one(event, size)
        self._changed.notify()

    def _push_one(self, event: TensorEvent, size: int) -> None:
        if self._bytes + size <= self._max_bytes or not self._events or self._on_full == "wait":
            self._events.append(event)
            self._sizes.append(size)
            self._bytes += size
        elif self._on_full == "drop":
            self.dropped += 1
        else:
            advice = 'read faster, raise max_bytes, or choose on_full="drop" or "wait"'
            self._end(Lagged(f"the subscriber is {self._bytes} bytes behind: {advice}"))

    def _end(self, error: Error | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._changed.notify()
            self._room.notify()
