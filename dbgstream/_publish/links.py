"""A publisher's URLs as one: its lifecycle, its senders, and what goes to all of them.

    NEW --open--> OPEN --close--> CLOSED
                    +----fork---> FORKED (in the child)

Only an open set takes tensors. A closed one has counted each as sent or dropped. A forked one
has no links, since their tasks and locks stayed with the parent. Coroutines here run on the
senders' loop, and the rest in any thread.
"""

import asyncio
import itertools
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from enum import Enum

import anyio

from .._core.errors import Closed, Error, FlushTimeout, NotFound, Undelivered
from .._core.events import check_seconds
from .._core.notes import NoteKind
from .._wire import tasks
from .._wire.addresses import Address, parse_url
from .._wire.native.entries import NOTE, Header
from .._wire.workers import Workers
from . import sender
from .gates import GateTable
from .hold import TrapState
from .link import Link, RetainedNotes
from .options import Options
from .outbox import Counters
from .vitals import SEND_SECONDS, VitalsLog
from .warner import Warner

log = logging.getLogger("dbgstream")
_FIRST_ATTEMPT_SECONDS = 1.0
_MOST_RETAINED_NOTES = 256
# Held strongly: in a forked child, collecting one would tamper with the parent's selector.
_open_sets: set["LinkSet"] = set()


class State(Enum):
    """Each value completes "the publisher ..."."""

    NEW = "is not open: use it in `async with`, or use connect_sync()"
    OPEN = "is open"
    CLOSED = "is closed"
    FORKED = "belongs to the process that this one forked from"


class LinkSet:
    def __init__(self, addresses: Sequence[Address], options: Options) -> None:
        self.state = State.NEW
        self.options, self.warn = options, Warner()
        self.gates = GateTable(len(addresses), self.warn)
        self.trap = TrapState()
        self.copiers = Workers(2, "publisher")  # for the large values of the async face
        self.vitals = VitalsLog(self.warn)
        self._retained: RetainedNotes = {}
        shared = self.gates, self._retained, self.trap, self.vitals, self.warn
        self._configured = [
            Link(address, position, options, *shared) for position, address in enumerate(addresses)
        ]
        self.urls = tuple(address.url for address in addresses)
        self.live = self._configured
        self.before_close: list[Callable[[], object]] = []
        self.closing: list[Callable[[float], Awaitable[None]]] = []
        self._senders: asyncio.Task[None] | None = None

    def check_open(self) -> None:
        if self.state is not State.OPEN:
            raise Closed(f"the publisher {self.state.value}")

    def select(self, urls: Sequence[str] | str | None) -> list[Link]:
        if urls is None:
            return self.live
        wanted = set(map(parse_url, [urls] if isinstance(urls, str) else urls))
        return [link for link in self.live if link.address in wanted]

    def connected(self) -> list[Link]:
        return [link for link in self.live if link.connected]

    def counters(self, url: str | None = None) -> Counters:
        links = self._configured if url is None else self.select(url)
        if url is not None and not links:
            raise NotFound(f"the publisher has no URL {url!r}; it has {list(self.urls)}")
        return Counters(
            sum(link.outbox.sent for link in links),
            sum(link.outbox.dropped for link in links),
            sum(link.outbox.queued_bytes for link in links),
        )

    def send_note(
        self, kind: str, data: bytes, step: int | None = None, about: str | None = None
    ) -> None:
        """A note `about` something describes the job: it waits for connections, not in queues."""
        header = Header(kind, form=NOTE)
        now, request = self.gates.now()
        step = now if step is None else step
        with self.gates.lock:
            if about is None:
                self._queue_note(self.live, header, step, data, request)
            elif self.retain_note(header, about, data):
                self._queue_note(self.connected(), header, step, data, None)

    def _queue_note(
        self, links: list[Link], header: Header, step: int, data: bytes, request: str | None
    ) -> None:
        for link in links:
            if self.state is not State.OPEN:
                return
            seq = link.outbox.put_note(header, step, data, request)
            if not seq:
                self.warn(f"dropped a note of kind {header.name!r}: {link.address.url} is behind")
            elif header.name == NoteKind.TRAP:
                link.last_finding = seq

    def retain_note(self, header: Header, about: str, data: bytes) -> bool:
        """Keeps a note for connections to come. False if it is nothing new."""
        with self.gates.lock:
            if self._retained.get((header, about)) == data:
                return False
            is_essential = header.name in (NoteKind.GRAPH, NoteKind.RUN)
            if is_essential or len(self._retained) < _MOST_RETAINED_NOTES:
                self._retained[header, about] = data
            return True

    async def open(self, lingers: bool) -> None:
        """Starts the senders. One that `lingers` lets batches fill before it sends them."""
        if self.state is not State.NEW:
            raise Closed("a publisher can be opened only once")
        for link in self.live:
            link.bind()
        self._senders = tasks.spawn(self._run_senders(lingers), "the senders")
        self.state = State.OPEN
        _open_sets.add(self)
        try:
            with anyio.move_on_after(_FIRST_ATTEMPT_SECONDS):
                await self._on_every_link(Link.first_attempt)
        except BaseException:
            await self._stop_senders()
            raise

    async def _run_senders(self, lingers: bool) -> None:
        # A group repeats its cancellation, where a single one could be lost in a scope below.
        async with anyio.create_task_group() as group:
            for link in self.live:
                group.start_soon(sender.serve, link, lingers)
            group.start_soon(self._keep_sending_vitals)

    async def _keep_sending_vitals(self) -> None:
        while True:
            await asyncio.sleep(SEND_SECONDS)
            for link in self.live:
                link.vitals.send(link.session, self.gates.step)

    async def _on_every_link(self, *actions: Callable[[Link], Awaitable[None]]) -> None:
        """All get their chance before the first error is raised."""

        async def attempt(action: Callable[[Link], Awaitable[None]], link: Link) -> None:
            try:
                await action(link)
            except Error as error:
                errors.append(error)

        errors: list[Error] = []
        async with anyio.create_task_group() as group:
            for action, link in itertools.product(actions, self.live):
                group.start_soon(attempt, action, link)
        if errors:
            raise errors[0]

    async def ready(self) -> None:
        self.check_open()
        if not all(link.connected for link in self.live):
            await self._on_every_link(Link.ready)

    async def flush(self, timeout: float | None) -> None:
        self.check_open()
        if timeout is not None:
            check_seconds("timeout", timeout)
        with anyio.move_on_after(timeout) as scope:
            await self._on_every_link(Link.flush)
        if scope.cancelled_caught:
            behind = [link.address.url for link in self.live if link.outbox.queued_bytes]
            raise FlushTimeout(
                f"{', '.join(behind or self.urls)} did not acknowledge within {timeout:g} s; "
                f"{self.counters().queued_bytes} bytes are still queued"
            )
        self._check_delivered()

    async def deliver(self, links: list[Link], seconds: float) -> list[Link]:
        """Those of `links` that acknowledge their queues in time. One that leaves is given up."""
        delivered: list[Link] = []

        async def flush(link: Link) -> None:
            if link in links:
                await link.flush(while_connected=True)
                delivered.append(link)

        with anyio.move_on_after(seconds), suppress(Error):
            await self._on_every_link(flush)
        return delivered

    def _check_delivered(self) -> None:
        losses = []
        for link in self.live:
            lost, link.outbox.lost_strict = link.outbox.lost_strict, 0
            if lost:
                reason = f" ({link.failure})" if link.failure else ""
                losses.append(f"{lost} for {link.address.url}{reason}")
        if losses:
            raise Undelivered(f"published tensors were not delivered: {', '.join(losses)}")

    def prepare_to_close(self) -> None:
        while self.before_close and self.state is State.OPEN:
            try:
                self.before_close.pop(0)()
            except Exception as error:
                self.warn(f"an adapter failed as the publisher closed: {error!r}")

    async def close(self, raises: bool) -> None:
        if self.state is not State.OPEN:
            return
        self.state = State.CLOSED
        try:
            with anyio.move_on_after(self.options.close_timeout, shield=True), suppress(Error):
                # Side by side, since the flush may use up all the time that there is.
                await self._on_every_link(Link.say_goodbye, Link.flush)
        finally:
            await self._stop_senders()
        try:
            self._check_delivered()
        except Undelivered as error:
            if raises:
                raise
            log.error("dbgstream: %s", error)

    async def _stop_senders(self) -> None:
        assert self._senders
        self.state = State.CLOSED
        try:
            await tasks.stop(self._senders)
        finally:
            _open_sets.discard(self)
            for link in self.live:
                link.end()
                unsent = link.outbox.abandon()
                if unsent:
                    log.warning("dbgstream: %d tensor(s) unsent to %s", unsent, link.address.url)
            await self.copiers.close()

    def _disown(self) -> None:
        self.state, self.live = State.FORKED, []
        self.gates.shut_after_fork()
        for link in self._configured:
            if link.ring:
                link.ring.disown()


def _after_fork() -> None:
    for links in _open_sets:
        links._disown()


os.register_at_fork(after_in_child=_after_fork)
