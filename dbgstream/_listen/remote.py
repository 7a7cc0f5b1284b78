"""A listener's methods, from another process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from ssl import SSLContext
from typing import Any, Self, SupportsBytes, cast

import anyio

from .._core.arrays import Bytes
from .._core.errors import Closed, Error, InvalidArgument, ProtocolError, Unauthorized, Unavailable
from .._core.events import Name, Note, RunInfo, TensorEvent, check_seconds
from .._core.rules import ActiveRule, Rule
from .._core.selection import Selection
from .._core.status import Status
from .._query.questions import Question, T
from .._wire import proto, tasks
from .._wire.addresses import parse_url, stored_token, token_for
from .._wire.grpc.connection import Connection, connect
from .._wire.grpc.stream import Stream
from .._wire.messages import parse, v1
from .._wire.native import calls
from .._wire.native.batch import Decoder, Message
from .._wire.native.entries import Entry
from .answers import METHODS, question_message, read_answer
from .control import Control
from .control_messages import RULE_HEADER, query_message, read_status
from .faults import TrapService
from .pauses import Breakpoints, Pause
from .subscriptions import OnFull, Subscription, weigh
from .trap_calls import RemoteTraps

_ANSWER_SECONDS = 60.0
_FAREWELL_SECONDS = 3.0


class Remote(Control):
    """One listener, over gRPC. `Client` is made of these, and says how they behave."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        ssl: SSLContext | None = None,
        connect_timeout: float = 5,
    ) -> None:
        check_seconds("connect_timeout", connect_timeout)
        self._address = parse_url(url)
        if self._address.scheme == "file":
            raise InvalidArgument(f"{self.url} is a directory of dumps, not a listener")
        self._token, self._ssl = token_for(self._address, token), ssl
        self._connect_timeout = connect_timeout
        self._shared: Connection | None = None
        self._connections: set[Connection] = set()
        self._is_open = False

    @property
    def url(self) -> str:
        return self._address.url

    async def __aenter__(self) -> Self:
        self._is_open = True
        try:
            await self.status()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, Unauthorized) and self._token and self._token == stored_token():
                raise Unauthorized(
                    "the listener needs its token, which is not the one that `dbgstream serve` "
                    "stored: pass token= (a Listener has it as .token), or set DBGSTREAM_TOKEN"
                ) from None
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_open = False
        connections = list(self._connections)
        for connection in connections:
            connection.abort()
        with anyio.CancelScope(shield=True):
            for connection in connections:
                await connection.wait_closed()

    async def _dial(self) -> Connection:
        if not self._is_open:
            raise Closed("the client is not open: use it in `async with`")
        with anyio.move_on_after(self._connect_timeout):
            connection = await connect(self._address, self._ssl, self._token)
            connection.on_change = self._connections.discard
            self._connections.add(connection)
            return connection
        raise self.silence(self._connect_timeout)

    async def _open(self, method: str, headers: dict[str, str] | None = None) -> Stream:
        await tasks.let_others_settle()  # a loop that has stood still learns of a closed socket
        if self._shared is None or not self._shared.takes_calls:
            self._shared = await self._dial()
        return self._shared.open(calls.CONTROL + method, headers)

    async def _answer(self, stream: Stream) -> Bytes | None:
        with anyio.move_on_after(_ANSWER_SECONDS):
            return await stream.receive()
        raise self.silence(_ANSWER_SECONDS)

    def silence(self, seconds: float) -> Unavailable:
        return Unavailable(f"{self._address.target} did not answer in {seconds:g} s")

    async def _call(
        self, method: str, requests: Iterable[Message], headers: dict[str, str] | None = None
    ) -> Bytes:
        with await self._open(method, headers) as stream:
            for request in requests:
                with anyio.move_on_after(_ANSWER_SECONDS) as scope:
                    await stream.send(*request)
                if scope.cancelled_caught:
                    raise self.silence(_ANSWER_SECONDS)
            stream.end()
            return await self._first_answer(stream)

    async def _first_answer(self, stream: Stream) -> Bytes:
        answer = await self._answer(stream)
        if answer is None:
            raise ProtocolError("the listener ended the call without an answer")
        return answer

    async def status(self) -> Status:
        return read_status(parse(v1.Status, await self._call("GetStatus", [[]])))

    async def runs(self) -> list[RunInfo]:
        answer = parse(v1.RunList, await self._call("Runs", [[]]))
        return [calls.convert(run, RunInfo) for run in answer.runs]

    async def _trap_services(self) -> list[TrapService]:
        return [RemoteTraps(self.url, self._call, self._items)]

    async def _watch(self, rule: Rule) -> ActiveRule:
        answer = await self._call("Watch", [[bytes(calls.rule_message(rule))]])
        return calls.convert(parse(v1.Rule, answer), ActiveRule)

    async def _unwatch(self, number: int, expected: ActiveRule | None) -> None:
        request = v1.RuleId(number, calls.rule_message(expected) if expected else None)
        await self._call("Unwatch", [[bytes(request)]])

    async def _items(self, method: str, query: SupportsBytes) -> AsyncIterator[Any]:
        # A connection of its own: an abandoned iterator must not use up the shared window.
        with await self._dial() as connection, connection.open(calls.CONTROL + method) as stream:
            await stream.send(bytes(query))
            stream.end()
            decoder = Decoder()
            while (message := await self._answer(stream)) is not None:
                names, items = await decoder.decode_in_turns(message)
                for item in names or items:
                    yield item

    async def _names(self, selection: Selection) -> list[Name]:
        return [name async for name in self._items("Names", query_message(selection))]

    def _select(self, selection: Selection) -> AsyncIterator[TensorEvent]:
        return self._items("Events", query_message(selection))

    async def _notes(self, kind: str | None, selection: Selection) -> list[Note]:
        return [note async for note in self._items("Notes", query_message(selection, kind))]

    async def _ask(self, question: Question[T]) -> T:
        items = self._items(METHODS[type(question)], question_message(question))
        return cast(T, read_answer(question, [item async for item in items]))

    @asynccontextmanager
    async def _lasting(self, method: str, request: bytes) -> AsyncIterator[tuple[Stream, Bytes]]:
        """A call on a connection of its own, so that control never waits behind its data."""
        with await self._dial() as connection, connection.open(calls.CONTROL + method) as stream:
            await stream.send(request)
            yield stream, await self._first_answer(stream)

    @asynccontextmanager
    async def _following(
        self,
        stream: Stream,
        feed: Subscription | Breakpoints,
        read: Callable[[], Coroutine[Any, Any, None]],
    ) -> AsyncIterator[None]:
        async def follow() -> None:
            try:
                await read()
            except Error as error:
                feed._end(error if self._is_open else None)
            except Exception as error:  # or it would pass for the regular end
                feed._end(Unavailable(f"reading from the listener failed: {error!r}"))
                raise
            finally:
                feed._end()

        reader = tasks.spawn(follow(), "reading from the listener")
        try:
            yield
            feed._end()
            stream.end()
            await asyncio.wait([reader], timeout=_FAREWELL_SECONDS)  # until its rule is gone
        finally:
            feed._end()
            await tasks.stop(reader)

    @asynccontextmanager
    async def _subscribe(
        self, wanted: Rule, opens_gates: bool, max_bytes: int, on_full: OnFull
    ) -> AsyncIterator[Subscription]:
        request = v1.Subscription(calls.rule_message(wanted), opens_gates, max_bytes, on_full)
        async with self._lasting("Subscribe", bytes(request)) as (stream, first):
            subscription = Subscription(Rule("*"), max_bytes, on_full, tasks.Signal())
            if rule := parse(v1.Batch, first).rule:
                subscription.rule = calls.convert(rule, ActiveRule)
            read = partial(self._read_events, stream, subscription)
            async with self._following(stream, subscription, read):
                yield subscription

    async def _read_events(self, stream: Stream, subscription: Subscription) -> None:
        decoder = Decoder()
        while (message := await stream.receive()) is not None:
            dropped = decoder.dropped
            _, items = await decoder.decode_in_turns(message)
            events = [item for item in items if isinstance(item, TensorEvent)]
            subscription.dropped += decoder.dropped - dropped
            subscription._push(events, weigh(events))
            await asyncio.sleep(0)
            await subscription._room.until(lambda: not subscription._holds_back)

    @asynccontextmanager
    async def _breakpoints(self, rule: Rule) -> AsyncIterator[Breakpoints]:
        request = bytes(calls.rule_message(rule))
        async with self._lasting("Breakpoints", request) as (stream, first):
            feed = Breakpoints(calls.convert(parse(v1.PauseUpdate, first).rule, ActiveRule))
            async with self._following(stream, feed, partial(self._read_pauses, stream, feed)):
                yield feed

    async def _read_pauses(self, stream: Stream, feed: Breakpoints) -> None:
        reader = calls.TensorReader()
        while (message := await stream.receive()) is not None:
            update = parse(v1.PauseUpdate, message)
            if update.ended:
                feed._withdraw(update.id)
            elif event := reader.add(update.batch):
                reader, release = calls.TensorReader(), partial(self._release, feed, update.id)
                if not feed._ended:
                    skip = partial(self._skip, feed, update.id) if update.can_skip else None
                    feed._offer(Pause(update.id, event, _read_only(update), release, skip))

    async def _skip(self, feed: Breakpoints, number: int) -> None:
        request = v1.ResumeRequest(number, v1.Release(done=True, skip=True))
        await self._call("Resume", [[bytes(request)]], {RULE_HEADER: str(feed.rule.id)})
        feed._withdraw(number)

    async def _release(
        self, feed: Breakpoints, number: int, edit: Entry | None, step: bool
    ) -> bool:
        pause = proto.integer(1, number)
        parts = calls.wrap_tensor(edit, 1) if edit else ()
        requests: list[Message] = [[pause, proto.head(2, sum(map(len, p))), *p] for p in parts]
        requests.append([bytes(v1.ResumeRequest(number, v1.Release(done=True, step=step)))])
        answer = await self._call("Resume", requests, {RULE_HEADER: str(feed.rule.id)})
        feed._withdraw(number)
        return not parse(v1.Resumed, answer).unconfirmed


def _read_only(update: v1.PauseUpdate) -> str | None:
    return None if update.editable else update.read_only or "the job cannot take a value"
