"""The server: both protocols on one port and one socket."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial
from ssl import SSLContext
from typing import Self

import anyio

from .._core import limits
from .._core.errors import Closed, InvalidArgument, Unsupported
from .._core.events import Name, Note, RunInfo, TensorEvent, check_index, check_seconds, check_text
from .._core.paths import user_path
from .._core.patterns import matcher
from .._core.rules import ActiveRule, Rule
from .._core.runs import Launch, label_launches, narrow_labels
from .._core.selection import Selection
from .._core.status import Status
from .._query.questions import Question, T
from .._store import Recorder, Recording
from .._store.eviction import FEWEST_BYTES
from .._store.recording import launches_of
from .._store.temporary import mark_lifetime, remove_abandoned, temporary_directory
from .._wire import tasks
from .._wire.addresses import DEFAULT_PORT, Address, check_token, is_loopback, new_token
from .._wire.grpc.server import Handler, Server
from .._wire.native import calls
from .._wire.tfdbg.service import SERVICE
from .._wire.workers import Workers
from .access import require_own_user, require_token
from .control import Control
from .control_service import ControlService
from .faults import Fault, TrapService
from .health import WATCH, health_handlers
from .hub import Hub
from .jobs import Job
from .native import NativeService
from .pauses import Breakpoints, Pause
from .subscriptions import OnFull, Subscription, next_page
from .tfdbg.service import tfdbg_handlers

_GRACE_SECONDS = 2.0


class Listener(Control):
    """Receives tensors. Use it in `async with`; docs/reference.md has the arguments.

    Leaving it releases paused jobs, acknowledges what has arrived, and ends subscriptions.
    """

    def __init__(
        self,
        port: int | None = DEFAULT_PORT,
        host: str = "127.0.0.1",
        *,
        socket: str | os.PathLike[str] | None = None,
        record: str | os.PathLike[str] | None = None,
        record_max_bytes: int | None = None,
        history: int = 0,
        rules: Iterable[Rule] = (),
        token: str | None = None,
        ssl: SSLContext | None = None,
        allow_tensorflow: bool = False,
        break_timeout: float = 300,
        shared_memory: bool = True,
    ) -> None:
        check_text("host", host)
        check_seconds("break_timeout", break_timeout)
        host = host.strip().removeprefix("[").removesuffix("]")
        if not host:
            raise InvalidArgument("the host is empty: use 127.0.0.1, or 0.0.0.0 for every address")
        # With port 0, the two addresses of `localhost` would get two ports.
        self._host = "127.0.0.1" if host.lower() == "localhost" else host
        self._port = None if port is None else check_index("port", port, 0, 16)
        self._socket = None if socket is None else user_path(socket).absolute()
        if port is None and socket is None:
            raise InvalidArgument("a listener needs a port or a socket")
        self._is_exposed = port is not None and not is_loopback(self._host)
        token = os.environ.get("DBGSTREAM_TOKEN", "").strip() or None if token is None else token
        if self._is_exposed and token is None:
            raise InvalidArgument(f"refusing to listen on {host}, beyond loopback, without a token")
        self._token = new_token() if token is None else check_token(token)
        self._record = None if record is None else user_path(record).absolute()
        if history is True:
            raise InvalidArgument("history must be a number of bytes, such as 1 << 30, not True")
        self._history = check_index("history", history, 0, 63)
        self._record_max_bytes = record_max_bytes
        self._ssl, self._allow_tensorflow = ssl, allow_tensorflow
        self._shared_memory = shared_memory
        self._hub = Hub(break_timeout)
        for rule in rules if isinstance(rules, Iterable) else [rules]:
            if not isinstance(rule, Rule):
                raise InvalidArgument(f"rules must be Rule objects, not {type(rule).__name__}")
            self._hub.rulebook.add(rule)
        self._recording: Recording | None = None
        self._directory: str | None = None
        self._readers = Workers(4)
        self._resources: AsyncExitStack | None = None
        self._is_open = False

    @property
    def port(self) -> int | None:
        return self._port

    @property
    def urls(self) -> tuple[str, ...]:
        """The TCP one first."""
        if self._port == 0:
            raise Closed("a listener on port 0 has no URL until it is entered with `async with`")
        scheme = "grpcs" if self._ssl else "grpc"
        tcp = [] if self._port is None else [Address(scheme, self._host, self._port)]
        unix = [] if self._socket is None else [Address("unix", path=str(self._socket))]
        return tuple(address.url for address in tcp + unix)

    @property
    def url(self) -> str:
        return self.urls[0]

    @property
    def token(self) -> str:
        """What reading and control need over TCP."""
        return self._token

    @property
    def recording(self) -> Recording | None:
        """A reader of `record` or of `history`, while the listener is open."""
        return self._recording

    async def __aenter__(self) -> Self:
        if self._resources:
            raise Closed("a listener can be opened only once")
        # Freeing one large block makes glibc keep freed memory, instead of faulting in fresh
        # pages for every tensor, which would halve the speed.
        bytes(30 * limits.MIB)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._readers.close)
            if self._record or self._history:
                await self._start_recording(stack)
            server = Server(self._handlers())
            stack.push_async_callback(self._stop_serving, server)
            if self._port is not None:
                self._port = await server.listen_tcp(self._host, self._port, self._ssl)
            if self._socket:
                await server.listen_unix(self._socket)
            self._resources, self._is_open = stack.pop_all(), True
        return self

    async def __aexit__(self, *exception: object) -> None:
        assert self._resources
        self._is_open = False
        with anyio.CancelScope(shield=True):
            await self._resources.aclose()

    def _handlers(self) -> dict[str, Handler]:
        hub = self._hub
        ours = NativeService(hub, self._shared_memory).handlers()
        theirs = tfdbg_handlers(hub, self._readers, self._recording)
        guard = require_token if self._is_exposed else require_own_user
        ours = guard(ours, self._token)
        if not self._allow_tensorflow:
            theirs = guard(theirs, self._token)
        control = require_token(
            ControlService(self, self._event_pages, hub).handlers(), self._token
        )
        health = health_handlers(lambda: self._is_open, lambda: not hub.intake.record_error)
        return ours | theirs | control | health

    async def _start_recording(self, stack: AsyncExitStack) -> None:
        directory, size = self._record, self._record_max_bytes
        if directory is None:
            directory = stack.enter_context(temporary_directory())
            size = max(self._history, FEWEST_BYTES)
        self._directory = str(directory)
        # Entered in the worker, so that a cancelled start still closes what it opened.
        files, writer = stack.enter_context(ExitStack()), Workers(1)
        stack.push_async_callback(writer.close)
        stack.push_async_callback(self._readers.close)
        durable = self._record is not None
        if not durable:
            await writer.run(remove_abandoned)
        recorder = await writer.run(lambda: files.enter_context(Recorder(directory, size, durable)))
        await writer.run(mark_lifetime, recorder, durable)
        self._recording = await writer.run(lambda: files.enter_context(Recording(directory)))
        self._hub.intake.record_with(recorder, is_promised=durable)
        writing = tasks.spawn(self._hub.intake.keep_writing(writer), "the recording's writer")
        stack.push_async_callback(tasks.stop, writing)

    async def _stop_serving(self, server: Server) -> None:
        hub = self._hub
        try:
            server.stop_accepting()
            await hub.begin_closing()
            hub.holds.close()
            hub.intake.stop_waiting_for_subscribers()
            # In this order: a job drops both its connections when one ends, and would miss the
            # release or the last acknowledgement.
            await server.wind_down([calls.INGEST + "Pause"], _GRACE_SECONDS)
            data = calls.INGEST + "Publish", SERVICE + "SendEvents"
            await server.wind_down(data, _GRACE_SECONDS)
            await server.wind_down(
                [calls.INGEST + "Attach", calls.INGEST + "Fault", WATCH], _GRACE_SECONDS
            )
            await hub.intake.settle()
        finally:
            for subscription in hub.intake.subscriptions:
                subscription._end()
            await server.close(_GRACE_SECONDS)

    def _live(self) -> Hub:
        if not self._is_open:
            raise Closed("the listener is not open: use it in `async with`")
        return self._hub

    async def status(self) -> Status:
        hub = self._hub
        return Status(
            self.urls,
            tuple(job.status() for job in hub.jobs),
            tuple(hub.rulebook.rules.values()),
            tuple(hold.status() for hold in hub.holds.active.values()),
            str(self._record) if self._record else None,
            hub.intake.record_error,
            faults=tuple(hub.traps.statuses()),
            directory=self._directory,
        )

    async def _trap_services(self) -> list[TrapService]:
        return [] if self._hub.closing else [self._live().traps]

    async def _watch(self, rule: Rule) -> ActiveRule:
        return await self._live().watch(rule)

    async def _unwatch(self, number: int, expected: ActiveRule | None) -> None:
        await self._live().unwatch(number, expected)

    def _subscribe(
        self, wanted: Rule, opens_gates: bool, max_bytes: int, on_full: OnFull
    ) -> AbstractAsyncContextManager[Subscription]:
        return self._live().subscribe(wanted, opens_gates, max_bytes, on_full)

    def _breakpoints(self, rule: Rule) -> AbstractAsyncContextManager[Breakpoints]:
        return self._live().breakpoints(rule)

    def _past(self) -> Recording:
        self._live()
        if self._recording is None:
            raise Unsupported("this listener keeps nothing: give it record= or history=")
        return self._recording

    async def _names(self, selection: Selection) -> list[Name]:
        offered = [
            (Launch(job.run, job.launch), list(job.names.values())) for job in self._live().jobs
        ]
        return await self._readers.run(self._merge_names, selection, offered)

    def _merge_names(
        self, selection: Selection, offered: list[tuple[Launch, list[Name]]]
    ) -> list[Name]:
        """The recorded names, and those of live jobs, which the recording may have lost."""
        found, launches = [], [launch for launch, _ in offered]
        if self._recording:
            found = self._recording.names(selection.pattern, run=selection.run, rank=selection.rank)
            launches = launches_of(self._recording) + launches
        labels = narrow_labels(label_launches(launches), selection.run)
        matches = matcher(selection.pattern)
        for launch, names in offered:
            if launch in labels:
                chosen = [n for n in names if selection.rank in (None, n.rank) and matches(n.name)]
                label = labels[launch]
                found += chosen if label == launch.run else [replace(n, run=label) for n in chosen]
        return list({(n.run, n.rank, n.name, n.slot, n.op): n for n in found}.values())

    async def _event_pages(self, selection: Selection) -> AsyncGenerator[list[TensorEvent], None]:
        events = await self._readers.run(self._past().select, selection)
        while page := await self._readers.run(next_page, events):
            yield page

    async def _select(self, selection: Selection) -> AsyncIterator[TensorEvent]:
        async for page in self._event_pages(selection):
            for event in page:
                yield event

    async def _notes(self, kind: str | None, selection: Selection) -> list[Note]:
        run, rank, steps = selection.run, selection.rank, selection.steps
        return await self._readers.run(
            partial(
                self._past().notes, kind, run=run, rank=rank, step=steps, request=selection.request
            )
        )

    async def _ask(self, question: Question[T]) -> T:
        return await self._readers.run(question.answer, self._past())

    async def runs(self) -> list[RunInfo]:
        return await self._readers.run(self._past().runs)


def jobs_of(listener: Listener) -> list[Job]:
    """For the metrics, which show more of a job than its status does."""
    return list(listener._live().jobs)


def borrow_pause(
    listener: Listener, number: int, on_end: Callable[[], object]
) -> tuple[Pause, float]:
    """For the page, which may act on every pause."""
    return listener._hub.holds.borrow(number, on_end)


async def fault_of(listener: Listener, identifier: str) -> Fault:
    """For the page, which learns of faults from the status."""
    traps = listener._live().traps
    return Fault(await traps.get_fault(identifier), traps, listener._select)
