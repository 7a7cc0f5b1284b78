"""Jobs held at breakpoints, and those who may let them go.

A `Hold` is the listener's side of one waiting job, and each client sees it as its own `Pause`.

- A hold lasts only while a rule that fired does, so a client that leaves never strands a job.
- It ends once: the first release wins, and every `Pause` of it ends with it.
- An edit is checked before the hold ends, and confirmed only by the job's answer.
"""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from .._core import arrays, edits, frameworks
from .._core.dtypes import Array
from .._core.errors import Error, PauseEnded, Unavailable, Unsupported
from .._core.events import TensorEvent
from .._core.rules import ActiveRule
from .._core.status import PauseStatus
from .._wire.native.entries import Entry, Header
from .._wire.tasks import Signal
from .jobs import Job
from .rulebook import Rulebook
from .subscriptions import selector

log = logging.getLogger("dbgstream")

Release = Callable[[Entry | None, bool], Awaitable[bool]]
Skip = Callable[[], Awaitable[None]]
# A job that is frozen takes its edit when it wakes, which a resume cannot wait for.
_TAKING_SECONDS = 2.0
_SKIPPING_SECONDS = 10.0


class Pause:
    """A job waiting at `event`. `read_only` is why `resume` can take no value, or None."""

    def __init__(
        self,
        id: int,
        event: TensorEvent,
        read_only: str | None,
        release: Release,
        skip: Skip | None,
    ) -> None:
        self.id, self.event, self.read_only = id, event, read_only
        self._release, self._skip = release, skip
        self._ending = asyncio.Event()

    @property
    def editable(self) -> bool:
        return self.read_only is None

    @property
    def can_skip(self) -> bool:
        return self._skip is not None

    @property
    def ended(self) -> bool:
        return self._ending.is_set()

    async def wait_ended(self) -> None:
        """Returns when the job has moved on, for whatever reason."""
        await self._ending.wait()

    async def resume(self, value: Any = None) -> bool:
        """Lets the job go on, with `value` in place of its own. A bad value keeps the pause.

        Raises `PauseEnded` if the job went on without the value, and returns False if it has
        not said within 2 s whether it took it.
        """
        return await self._release(self._edit(value), False)

    async def step(self, value: Any = None) -> bool:
        """As `resume`, and the job pauses again at its next tap, whatever its name."""
        return await self._release(self._edit(value), True)

    async def skip(self) -> None:
        """Lets the job go on, and drop this step's update. A refusal raises and keeps the pause."""
        self._check_live()
        if self._skip is None:
            raise Unsupported("this job cannot skip a step: it has no trap on an optimizer")
        await self._skip()

    def _check_live(self) -> None:
        if self.ended:
            raise PauseEnded(f"the pause at {self.event.name!r} has ended")

    def _edit(self, value: Any) -> Entry | None:
        event = self.event
        self._check_live()
        if value is None:
            return None
        if not self.editable:
            raise Unsupported(f"{event.name!r} cannot be edited: {self.read_only}")
        given: Array = frameworks.to_array(value)[1] if hasattr(value, "dtype") else value
        data = arrays.to_bytes(edits.replacement(given, event.dtype, event.shape))
        header = Header(event.name, dtype=event.dtype, shape=event.shape)
        return Entry(header, seq=0, step=0, iteration=-1, wall_time=0.0, data=data)

    def __repr__(self) -> str:
        return f"<Pause {self.id} at {self.event.key!r}, step {self.event.step}>"


class Breakpoints:
    """An async iterator of `Pause`. `rule` is the break rule that it owns."""

    def __init__(self, rule: ActiveRule) -> None:
        self.rule = rule
        self._live: dict[int, Pause] = {}
        self._unread: dict[int, Pause] = {}
        self._ended = False
        self._error: Error | None = None
        self._changed = Signal()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Pause:
        await self._changed.until(lambda: self._unread or self._ended)
        if self._unread:
            return self._unread.pop(next(iter(self._unread)))
        raise self._error or StopAsyncIteration

    def _offer(self, pause: Pause) -> None:
        self._live[pause.id] = self._unread[pause.id] = pause
        self._changed.notify()

    def _withdraw(self, number: int) -> None:
        if pause := self._live.pop(number, None):
            self._unread.pop(number, None)
            pause._ending.set()
            self._changed.notify()

    def _end(self, error: Error | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            for number in list(self._live):
                self._withdraw(number)
            self._changed.notify()


@dataclass(eq=False)
class Hold:
    """The listener's side of a pause. It lasts while one of `rules` does."""

    id: int
    job: Job
    event: TensorEvent
    rules: set[int]
    changed: Signal
    since: float = field(default_factory=time.time)
    deadline: float = math.inf  # by the monotonic clock, the earlier side's `break_timeout`
    ended: bool = False
    edit: Entry | None = None
    step: bool = False
    read_only: str = ""  # why the job could not use an edit
    # The job's answer to the edit, once it is known: None if it took it, or else why not.
    refusal: "asyncio.Future[str | None]" = field(default_factory=asyncio.Future)
    can_skip: bool = False
    # While a skip is wanted: the job's answer to come, which is empty if it has granted it.
    skip_answer: "asyncio.Future[str] | None" = None
    on_end: list[Callable[[], object]] = field(default_factory=list)

    def status(self) -> PauseStatus:
        job, event = self.job, self.event
        where = event.step, event.name, event.slot, event.op
        return PauseStatus(
            self.id, job.publisher, job.run, job.rank, *where, self.since, event.request
        )


class Holds:
    def __init__(self, rulebook: Rulebook) -> None:
        self.active: dict[int, Hold] = {}
        self.feeds: dict[int, Breakpoints] = {}  # by the id of their rule
        self._rulebook = rulebook
        self._ids = itertools.count(1)
        self._closed = False

    @contextmanager
    def hold(
        self,
        job: Job,
        event: TensorEvent,
        rules: Iterable[int],
        changed: Signal,
        read_only: str = "",
        can_skip: bool = False,
    ) -> Iterator[Hold]:
        """`changed` is notified when it ends. Rule 0 stands for a step."""
        fired = {number or job.stepping_rule for number in rules} & self._rulebook.rules.keys()
        hold = Hold(next(self._ids), job, event, fired, changed, ended=self._closed or not fired)
        hold.read_only, hold.can_skip = read_only, can_skip
        try:
            if not hold.ended:
                self.active[hold.id] = hold
                log.info("%s paused at %r, step %d", job.label, event.name, event.step)
                for feed in self.feeds.values():
                    self._offer(hold, feed)
            yield hold
        finally:
            self._end(hold)

    def _offer(self, hold: Hold, feed: Breakpoints) -> None:
        # A pause from a plain `watch` has no owner, so any breakpoint on its name may end it.
        unowned = hold.rules - self.feeds.keys()
        by_name = replace(feed.rule, when=None, every=None)
        if feed.rule.id in hold.rules or (unowned and selector(by_name)(hold.event)):
            feed._offer(self._pause(hold, feed.rule.id))

    def _pause(self, hold: Hold, rule: int) -> Pause:
        read_only = hold.read_only or None
        if hold.event.value is None:
            read_only = f"it has no value ({hold.event.missing})"
        elif hold.job.protocol != "native":
            read_only = "it came over tfdbg, TensorFlow's protocol, which has no edits"
        skip = partial(self._skip, hold) if hold.can_skip else None
        return Pause(hold.id, hold.event, read_only, partial(self._release, hold, rule), skip)

    async def _skip(self, hold: Hold) -> None:
        answer = hold.skip_answer = hold.skip_answer or asyncio.Future()
        hold.changed.notify()
        await hold.changed.until(lambda: answer.done() or hold.ended, _SKIPPING_SECONDS)
        if answer.done() and answer.result():
            raise Unsupported(f"the job cannot skip this step: {answer.result()}")
        if not answer.done() and hold.ended:
            raise PauseEnded("the job went on, and has not confirmed the skip")
        if not answer.done():
            raise Unavailable("the job has not confirmed the skip; it may yet take it")

    def borrow(self, number: int, on_end: Callable[[], object]) -> tuple[Pause, float]:
        """Any pause and its deadline. After a step, the next is of the newest rule that made it."""
        hold = self.active.get(number)
        if hold is None:
            raise PauseEnded(f"pause {number} has ended")
        pause = self._pause(hold, 0)
        hold.on_end += [pause._ending.set, on_end]
        return pause, hold.deadline

    async def _release(self, hold: Hold, rule: int, edit: Entry | None, step: bool) -> bool:
        if step:
            if hold.job.protocol != "native":
                raise Unsupported("a tfdbg job cannot step: set another breakpoint, and resume")
            hold.job.stepping_rule = rule or max(hold.rules)
        hold.edit, hold.step = edit, step
        self._end(hold)
        if not edit:
            return True
        await asyncio.wait([hold.refusal], timeout=_TAKING_SECONDS)
        if hold.refusal.done() and hold.refusal.result():
            raise PauseEnded(hold.refusal.result())
        return hold.refusal.done()

    def _end(self, hold: Hold) -> None:
        hold.ended = True
        if self.active.pop(hold.id, None):
            log.info("%s goes on%s", hold.job.label, " with an edit" if hold.edit else "")
            for feed in self.feeds.values():
                feed._withdraw(hold.id)
            while hold.on_end:
                hold.on_end.pop()()
        hold.changed.notify()

    def attach(self, feed: Breakpoints) -> None:
        self.feeds[feed.rule.id] = feed
        for hold in self.active.values():
            self._offer(hold, feed)

    def drop_rule(self, number: int) -> None:
        if feed := self.feeds.pop(number, None):
            feed._end()
        for hold in list(self.active.values()):
            hold.rules.discard(number)
            if not hold.rules:
                self._end(hold)

    def close(self) -> None:
        self._closed = True
        for hold in list(self.active.values()):
            self._end(hold)
        for feed in self.feeds.values():
            feed._end()
