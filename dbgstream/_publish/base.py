"""What the async and the blocking publisher share: all that never waits, and the sender pool."""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from ssl import SSLContext
from typing import Any, TypeVar

import anyio

from .._core import limits
from .._core.errors import Closed, Error, FlushTimeout, LimitExceeded, NotFound, Undelivered
from .._core.events import IDENTITY, Name, check_index, check_seconds, check_text
from .._launch import identity
from .._wire import tasks
from .._wire.addresses import check_token
from .._wire.native.entries import NOTE, Header, pack_note
from .._wire.tfdbg import events as tfdbg
from . import sender
from .adapter import Adapter
from .emitter import Emitter
from .link import Link
from .options import OnFull, Options, Protocol, Urls, parse_urls
from .outbox import Counters
from .switchboard import Switchboard

log = logging.getLogger("dbgstream")
T = TypeVar("T")
_FIRST_ATTEMPT_SECONDS = 1.0
# Held strongly: in a forked child, collecting one would tamper with the parent's selector.
_open_publishers: set["BasePublisher"] = set()


class BasePublisher:
    def __init__(
        self,
        urls: Urls = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        connect_timeout: float = 30,
        close_timeout: float = 5,
        break_timeout: float = 300,
        max_bytes: int = 64 * limits.MIB,
        on_full: OnFull = "drop",
        protocol: Protocol = "auto",
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
        max_file_bytes: int = 10 * limits.GIB,
    ) -> None:
        self._options = options = Options(
            identity.default_run() if run is None else run,
            identity.default_rank() if rank is None else rank,
            *(connect_timeout, close_timeout, break_timeout, max_bytes, on_full, protocol),
            *(None if token is None else check_token(token), ssl, shared_memory, max_file_bytes),
        )
        self._board = board = Switchboard()
        board.links = self._links = [
            Link(where, options, board, number) for number, where in enumerate(parse_urls(urls))
        ]
        self._quiet = board.quiet
        self._emitter = Emitter(board, options)
        self.adapter = Adapter(board, self._emitter, self._call)
        self._pool: asyncio.Task[None] | None = None
        self._runs_begun = 0
        self._last_run: object = None

    @property
    def urls(self) -> tuple[str, ...]:
        return tuple(link.address.url for link in self._links)

    @property
    def run(self) -> str:
        return self._options.run

    @property
    def rank(self) -> int:
        return self._options.rank

    @property
    def current_step(self) -> int:
        return self._board.step

    @property
    def connected(self) -> bool:
        """Whether some URL has a listener now, or is a directory."""
        return any(link.connected for link in self._board.links)

    @property
    def gate_epoch(self) -> int:
        """Changes whenever an answer of `is_open` may have, so answers can be cached by it."""
        return self._board.epoch

    def is_open(self, name: str, slot: int = 0, op: str = IDENTITY, url: str | None = None) -> bool:
        """Whether a tap could send something at this step. Lets a caller skip a costly copy."""
        board = self._board
        try:
            key = board.key(name, slot, op)
        except Error as error:
            board.warn(f"{name!r:.200} cannot be tapped: {error}")
            return False
        if key.shut:
            return False
        return any(key.gates[index].may_fire(board.step) for index, _ in self._emitter.select(url))

    def step(self, n: int | None = None) -> None:
        """Goes to the next step, or to step `n`."""
        self._board.set_step(n)

    def counters(self, url: str | None = None) -> Counters:
        """Summed over all URLs, or for one."""
        links = self._links if url is None else [link for _, link in self._emitter.select(url)]
        if url is not None and not links:
            raise NotFound(f"the publisher has no URL {url!r}; it has {list(self.urls)}")
        boxes = [link.outbox for link in links]
        return Counters(
            sum(box.sent for box in boxes),
            sum(box.dropped for box in boxes),
            sum(box.queued_bytes for box in boxes),
        )

    def declare(self, names: Iterable[Name], *, graph: bytes | None = None) -> None:
        """Offers names before their first tap. `graph` is their serialized GraphDef."""
        devices = {self._board.declare(name).name.device: None for name in names}
        if graph and len(graph) > limits.GRAPH_BYTES:
            raise LimitExceeded(f"the graph is past the graph size limit {limits.GRAPH_BYTES}")
        for device in devices or [""]:
            if graph and graph != self._board.graphs.get(device):
                self._board.graphs = {**self._board.graphs, device: bytes(graph)}
                self._send_note("graph", pack_note({"device": device}, graph), about=device)

    def note(
        self, kind: str, data: Mapping[str, Any], blob: bytes = b"", step: int | None = None
    ) -> None:
        """Sends a `Note`, whatever the gates are. Like a tap, it never raises or waits."""
        try:
            check_text("a note's kind", kind)
            step = None if step is None else check_index("step", step, 0, 62)
            about = str(data.get("text")) if kind == "notice" else None
            self._send_note(kind, pack_note(data, bytes(blob)), step, about)
        except Exception as error:
            self._board.warn(f"dropped a note of kind {kind!r:.200}: {error}")

    def _send_note(
        self, kind: str, data: bytes, step: int | None = None, about: str | None = None
    ) -> None:
        """A note `about` something describes the job: it waits for connections, not in queues."""
        board, header = self._board, Header(kind, form=NOTE)
        when = board.step if step is None else step
        with board.lock:
            if about is not None and not board.stand((kind, about), header, data):
                return
            self._queue_note(header, when, data, stands=about is not None)

    def _queue_note(self, header: Header, step: int, data: bytes, *, stands: bool) -> None:
        for link in self._board.links:
            wanted = not self._emitter.closed and (link.connected or not stands)
            if wanted and not link.outbox.put_note(header, step, data):
                behind = f"{link.address.url} is behind"
                self._board.warn(f"dropped a note of kind {header.name!r}: {behind}")

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks until the senders' loop has run `coroutine`, where that is another thread's."""
        coroutine.close()
        raise Closed("an async publisher cannot block")

    # The rest runs on the event loop.

    def _check_open(self) -> None:
        if self._emitter.closed:
            raise Closed(self._emitter.closed)

    async def _open(self, lingers: bool) -> None:
        if self._pool:
            raise Closed("a publisher can be opened only once")
        for link in self._links:
            link.bind()
        self._pool = tasks.spawn(self._run_pool(lingers), "the senders")
        self._emitter.closed = None
        _open_publishers.add(self)
        try:
            with anyio.move_on_after(_FIRST_ATTEMPT_SECONDS):
                for link in self._links:
                    await link.changed.until(lambda link=link: link.tried)  # type: ignore[misc]
        except BaseException:
            await self._stop_pool()
            raise

    async def _run_pool(self, lingers: bool) -> None:
        async with anyio.create_task_group() as pool:
            for link in self._links:
                pool.start_soon(sender.serve, link, lingers)

    async def _on_every_link(self, action: Callable[[Link], Awaitable[None]]) -> None:
        """All get their chance before the first error is raised."""

        async def attempt(link: Link) -> None:
            try:
                await action(link)
            except Error as error:
                errors.append(error)

        errors: list[Error] = []
        async with anyio.create_task_group() as group:
            for link in self._board.links:
                group.start_soon(attempt, link)
        if errors:
            raise errors[0]

    async def _ready(self) -> None:
        self._check_open()
        if not all(link.connected for link in self._links):
            await self._on_every_link(Link.ready)

    async def _flush(self, timeout: float | None) -> None:
        self._check_open()
        if timeout is not None:
            check_seconds("timeout", timeout)
        with anyio.move_on_after(timeout) as scope:
            await self._on_every_link(Link.flush)
        if scope.cancelled_caught:
            behind = [link.address.url for link in self._links if link.outbox.queued_bytes]
            raise FlushTimeout(
                f"{', '.join(behind or self.urls)} did not acknowledge within {timeout:g} s; "
                f"{self.counters().queued_bytes} bytes are still queued"
            )
        self._check_delivered()

    def _check_delivered(self) -> None:
        losses = []
        for link in self._links:
            lost, link.outbox.lost_strict = link.outbox.lost_strict, 0
            if lost:
                reason = f" ({link.failure})" if link.failure else ""
                losses.append(f"{lost} for {link.address.url}{reason}")
        if losses:
            raise Undelivered(f"published tensors were not delivered: {', '.join(losses)}")

    def _announce_run(self, *lists: Iterable[str]) -> list[tuple[Link, int]]:
        """Returns the links whose gates depend on this run's metadata, with its seq."""
        self._check_open()
        board, signature = self._board, [list(names) for names in lists]
        is_new, self._last_run = signature != self._last_run, signature
        self._runs_begun += 1
        if not is_new and not any(link.session.wants_every_run for link in board.links):
            return []
        given: dict[str, Any] = {"session_run_index": self._runs_begun - 1}
        given.update(zip(("input_names", "output_names", "target_nodes"), signature, strict=True))
        header, data = Header("run", form=NOTE), pack_note(tfdbg.core_metadata(board.step, given))
        links = [link for link in board.links if link.connected]
        told = [link for link in links if is_new or link.session.wants_every_run]
        board.stand(("run", ""), header, data)
        seqs = [(link, link.outbox.put_note(header, board.step, data)) for link in told]
        return [(link, seq) for link, seq in seqs if link.session.wants_every_run]

    async def _close(self, raises: bool) -> None:
        if self._emitter.closed:
            return
        self._emitter.closed = "the publisher is closed"
        try:
            with anyio.move_on_after(self._options.close_timeout, shield=True), suppress(Error):
                await self._on_every_link(Link.flush)
        finally:
            await self._stop_pool()
        try:
            self._check_delivered()
        except Undelivered as error:
            if raises:
                raise
            log.error("dbgstream: %s", error)

    async def _stop_pool(self) -> None:
        assert self._pool
        self._emitter.closed = "the publisher is closed"
        try:
            await tasks.stop(self._pool)
        finally:
            _open_publishers.discard(self)
            for link in self._links:
                link.end()
                if unsent := link.outbox.abandon():
                    log.warning("dbgstream: %d tensor(s) unsent to %s", unsent, link.address.url)

    def _fall_silent(self) -> None:
        """In a forked child, where the senders are gone and any lock may be held."""
        self._emitter.closed = "the publisher belongs to the process that this one forked from"
        self._board.lock = threading.RLock()
        self._board.links = []
        for link in self._links:
            if link.ring:
                link.ring.disown()
        self._board.invalidate()


def _after_fork() -> None:
    for publisher in _open_publishers:
        publisher._fall_silent()


os.register_at_fork(after_in_child=_after_fork)
