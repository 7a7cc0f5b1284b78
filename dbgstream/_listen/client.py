"""The public client: of one listener, or of all that the user has on this host."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from ssl import SSLContext
from typing import Self, TypeVar

import anyio

from .._core.errors import Closed, InvalidArgument, NotFound, Unavailable, Unsupported
from .._core.events import Name, Note, RunInfo, TensorEvent
from .._core.rules import ActiveRule, Rule
from .._core.selection import Selection
from .._core.status import Status
from .._query.questions import Question
from .._store import Recording
from .._wire.addresses import chosen_url, default_url, parse_urls
from .._wire.workers import Workers
from . import discovery, merging
from .control import Control
from .discovery import Member
from .faults import TrapService
from .pauses import Breakpoints
from .remote import Remote
from .subscriptions import OnFull, Subscription, next_page

T = TypeVar("T")


class Client(Control):
    """Controls the listener at `url`. Use it in `async with`.

    With no `url` and no DBGSTREAM_URL, it controls all the listeners that the user has on this
    host when it is entered, as if they were one. After a lost connection, subscriptions and
    breakpoints raise `Unavailable`, and the next call connects again.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ssl: SSLContext | None = None,
        connect_timeout: float = 5,
    ) -> None:
        self._make = partial(Remote, token=token, ssl=ssl, connect_timeout=connect_timeout)
        self._timeout = connect_timeout
        self._looks_around = url is None and chosen_url() is None
        if url is None:
            addresses = parse_urls(default_url())
            url = next((a for a in addresses if a.scheme != "file"), addresses[0]).url
        self._first = self._make(url)
        self._members: list[Member] = []
        # What queries read from the disk, or None if they go to the only listener.
        self._directories: list[Path] | None = None
        # Kept between queries, since it remembers the damage that they came across.
        self._opened: tuple[list[Path], Recording] | None = None
        self._readers = Workers(1)
        self._stack = AsyncExitStack()

    @property
    def url(self) -> str:
        """The listener's, or the first one's."""
        return self._first.url

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self._looks_around:
                self._members = await discovery.join_all(stack, self._make, self._timeout)
            else:
                self._members = [await discovery.join(stack, self._first)]
            self._first, self._directories = self._members[0].remote, None
            self._readers = Workers(4)
            stack.push_async_callback(self._readers.close)
            if len(self._members) > 1:
                self._read_from(self._members)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._members, self._directories, self._opened = [], None, None
        await self._stack.aclose()

    def _read_from(self, members: Iterable[Member], others: Iterable[Path] = ()) -> None:
        """Has queries read the recordings of these listeners, and `others`, as one."""
        kept = [Path(member.directory) for member in members if member.directory]
        self._directories = [*kept, *others]

    async def _each(self, call: Callable[[Remote], Awaitable[T]]) -> dict[Remote, T]:
        """The answers of the listeners that are still there. A launch's ends with its job."""
        answers: dict[Remote, T] = {}
        failure: Exception = Closed("the client is not open: use it in `async with`")
        for member in self._members:
            try:
                answers[member.remote] = await call(member.remote)
            except Unavailable as error:
                failure = error
        if not answers:
            raise failure
        return answers

    def _renumber(self, remote: Remote) -> merging.Renumber:
        remotes = [member.remote for member in self._members]
        return lambda number: number * len(remotes) + remotes.index(remote)

    async def status(self) -> Status:
        if len(self._members) <= 1:
            return await self._first.status()
        parts = await self._each(Remote.status)
        return merging.merged_status({self._renumber(r): part for r, part in parts.items()})

    async def _trap_services(self) -> list[TrapService]:
        remotes = await self._each(Remote.status) if len(self._members) > 1 else [self._first]
        return [service for remote in remotes for service in await remote._trap_services()]

    async def _watch(self, rule: Rule) -> ActiveRule:
        added: dict[Remote, ActiveRule] = {}

        async def add(remote: Remote) -> None:
            added[remote] = await remote._watch(rule)

        try:
            await self._each(add)
        except BaseException:
            with anyio.move_on_after(self._timeout, shield=True):
                for remote, active in added.items():
                    await remote._unwatch(active.id, active)
            raise
        unconfirmed = tuple(job for active in added.values() for job in active.unconfirmed)
        return replace(next(iter(added.values())), unconfirmed=unconfirmed)

    async def _unwatch(self, number: int, expected: ActiveRule | None) -> None:
        if len(self._members) <= 1:
            return await self._first._unwatch(number, expected)
        if expected is None:
            meant = [rule for rule in (await self.status()).rules if rule.id == number]
            if len(meant) > 1:
                raise InvalidArgument(f"several listeners have a rule {number}: pass the rule")
            if not meant:
                raise NotFound(f"there is no rule {number}")
            expected = meant[0]
        await self._each(partial(_remove_copy, expected))

    @asynccontextmanager
    async def _subscribe(
        self, wanted: Rule, opens_gates: bool, max_bytes: int, on_full: OnFull
    ) -> AsyncIterator[Subscription]:
        async with AsyncExitStack() as stack:
            parts = await self._each(
                lambda remote: stack.enter_async_context(
                    remote._subscribe(wanted, opens_gates, max_bytes, on_full)
                )
            )
            if len(self._members) == 1:
                yield parts[self._first]
            else:
                merged = merging.merged_subscription(list(parts.values()), max_bytes, on_full)
                yield await stack.enter_async_context(merged)

    @asynccontextmanager
    async def _breakpoints(self, rule: Rule) -> AsyncIterator[Breakpoints]:
        async with AsyncExitStack() as stack:
            parts = await self._each(lambda r: stack.enter_async_context(r._breakpoints(rule)))
            if len(self._members) == 1:
                yield parts[self._first]
            else:
                feeds = {self._renumber(remote): feed for remote, feed in parts.items()}
                yield await stack.enter_async_context(merging.merged_breakpoints(feeds))

    async def _read(self, query: Callable[[Recording], T]) -> T:
        """Not through each listener: only one reader can tell which launch a name means."""

        def read() -> T:
            # A history goes with its listener.
            directories = [path for path in self._directories or () if path.is_dir()]
            if not directories:
                raise Unsupported("these listeners keep nothing: give them record= or history=")
            opened = self._opened
            if opened is None or opened[0] != directories:
                opened = self._opened = directories, Recording(*directories)
            return query(opened[1])

        return await self._readers.run(read)

    async def runs(self) -> list[RunInfo]:
        if self._directories is None:
            return await self._first.runs()
        return await self._read(lambda recording: recording.runs())

    async def _names(self, selection: Selection) -> list[Name]:
        if self._directories is None:
            return await self._first._names(selection)
        names: list[Name] = []
        if self._directories:
            pattern, run, rank = selection.pattern, selection.run, selection.rank
            names = await self._read(lambda recording: recording.names(pattern, run=run, rank=rank))
        for member in self._members:
            if member.directory is None:
                names += await member.remote._names(selection)
        return names

    def _select(self, selection: Selection) -> AsyncIterator[TensorEvent]:
        if self._directories is None:
            return self._first._select(selection)
        return self._read_events(selection)

    async def _read_events(self, selection: Selection) -> AsyncIterator[TensorEvent]:
        events = await self._read(lambda recording: recording.select(selection))
        while page := await self._readers.run(next_page, events):
            for event in page:
                yield event

    async def _notes(self, kind: str | None, selection: Selection) -> list[Note]:
        if self._directories is None:
            return await self._first._notes(kind, selection)
        run, rank, steps = selection.run, selection.rank, selection.steps
        request = selection.request
        return await self._read(
            lambda r: r.notes(kind, run=run, rank=rank, step=steps, request=request)
        )

    async def _ask(self, question: Question[T]) -> T:
        if self._directories is None:
            return await self._first._ask(question)
        return await self._read(question.answer)


async def _remove_copy(rule: ActiveRule, remote: Remote) -> None:
    """That listener's copy of the rule, which may have another number."""
    copies = [r for r in (await remote.status()).rules if merging.same_wish(r, rule)]
    if copies:
        copy = next((r for r in copies if r.id == rule.id), copies[0])
        await remote._unwatch(copy.id, copy)
