"""The service that `Client` calls: each method hands on to the listener's own."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from .._core import limits
from .._core.errors import PauseEnded, ProtocolError
from .._core.events import TensorEvent
from .._core.rules import ActiveRule, Rule, rule_fields
from .._core.selection import Selection
from .._query.questions import Question
from .._wire import proto
from .._wire.grpc.server import Handler
from .._wire.grpc.stream import Stream
from .._wire.messages import v1
from .._wire.native import calls
from .._wire.native.batch import Encoder, encode_dropped, encode_names
from .._wire.native.entries import to_entry
from .._wire.tasks import race
from .answers import METHODS, answer_items, read_question
from .control import Control
from .control_messages import RULE_HEADER, read_query, status_message
from .hub import Hub
from .pauses import Breakpoints
from .subscriptions import Subscription
from .trap_calls import trap_handlers


async def _query(stream: Stream) -> Selection:
    return read_query(await calls.request(stream, v1.Query))


class ControlService:
    def __init__(
        self,
        listener: Control,
        event_pages: Callable[[Selection], AsyncGenerator[list[TensorEvent], None]],
        hub: Hub,
    ) -> None:
        self._listener, self._event_pages, self._hub = listener, event_pages, hub

    def handlers(self) -> dict[str, Handler]:
        methods: dict[str, Handler] = {
            "Watch": self._watch,
            "Unwatch": self._unwatch,
            "GetStatus": self._status,
            "Subscribe": self._subscribe,
            "Breakpoints": self._breakpoints,
            "Resume": self._resume,
            "Names": self._names,
            "Events": self._events,
            "Notes": self._notes,
            "Runs": self._runs,
            **trap_handlers(self._hub.traps),
            **{name: partial(self._answer, kind) for kind, name in METHODS.items()},
        }
        return {calls.CONTROL + name: method for name, method in methods.items()}

    async def _watch(self, stream: Stream) -> None:
        rule = Rule(**rule_fields(await calls.request(stream, v1.Rule)))

        async def add() -> None:
            await stream.send(bytes(calls.rule_message(await self._listener._watch(rule))))

        await race(add, partial(stream.changed.until, lambda: stream.lost))

    async def _unwatch(self, stream: Stream) -> None:
        request = await calls.request(stream, v1.RuleId)
        expected = calls.convert(request.expected, ActiveRule) if request.expected else None
        await self._listener._unwatch(request.id, expected)
        await stream.send()

    async def _status(self, stream: Stream) -> None:
        await stream.send(bytes(status_message(await self._listener.status())))

    async def _subscribe(self, stream: Stream) -> None:
        request = await calls.request(stream, v1.Subscription)
        options: dict[str, Any] = rule_fields(request.rule or v1.Rule())
        options.update(max_bytes=request.max_bytes, on_full=request.on_full)
        options["mode"] = options["mode"] if request.opens_gates else None
        async with self._listener.subscribe(**options) as subscription:
            rule = subscription.rule
            await stream.send(proto.blob(13, bytes(calls.rule_message(rule))) if rule else b"")
            await race(partial(self._send_events, stream, subscription), stream.receive)

    async def _send_events(self, stream: Stream, subscription: Subscription) -> None:
        encoder, dropped = Encoder(), 0
        while events := await subscription._take(limits.MIB):
            await calls.send_all(stream, encoder.encode_items(events))
            if dropped != subscription.dropped:
                await stream.send(*encode_dropped(dropped := subscription.dropped))

    async def _breakpoints(self, stream: Stream) -> None:
        rule = Rule(**{**rule_fields(await calls.request(stream, v1.Rule)), "mode": "break"})
        async with self._listener._breakpoints(rule) as feed:
            await stream.send(bytes(v1.PauseUpdate(rule=calls.rule_message(feed.rule))))
            await race(partial(self._send_pauses, stream, feed), stream.receive)

    async def _send_pauses(self, stream: Stream, feed: Breakpoints) -> None:
        told: set[int] = set()
        while not feed._ended:
            if over := told - feed._live.keys():
                told -= over
                for number in over:
                    await stream.send(bytes(v1.PauseUpdate(number, ended=True)))
            elif feed._unread:
                pause = await anext(feed)
                told.add(pause.id)
                fields = bytes(
                    v1.PauseUpdate(
                        pause.id,
                        editable=pause.editable,
                        read_only=pause.read_only or "",
                        can_skip=pause.can_skip,
                    )
                )
                for message in calls.wrap_tensor(to_entry(pause.event), 2):
                    await stream.send(fields, *message)
            else:
                await feed._changed.wait()

    async def _resume(self, stream: Stream) -> None:
        reader = calls.TensorReader()
        edit: TensorEvent | None = None
        while True:
            request = await calls.request(stream, v1.ResumeRequest)
            if request.release is None:
                raise ProtocolError("a resume request has no release")
            if request.release.done:
                break
            edit = reader.add(request.release.batch)
        owner = stream.headers.get(RULE_HEADER)
        feeds = (feed for number, feed in self._hub.holds.feeds.items() if str(number) == owner)
        pause = next((feed._live.get(request.id) for feed in feeds), None)
        if pause is None:
            raise PauseEnded("the pause has ended")
        if request.release.skip:
            await pause.skip()
            await stream.send()
            return
        go_on = pause.step if request.release.step else pause.resume
        is_confirmed = await go_on(edit and edit.value)
        await stream.send(bytes(v1.Resumed(unconfirmed=not is_confirmed)))

    async def _names(self, stream: Stream) -> None:
        await calls.send_all(
            stream, encode_names(await self._listener._names(await _query(stream)))
        )

    async def _events(self, stream: Stream) -> None:
        encoder = Encoder()
        async with aclosing(self._event_pages(await _query(stream))) as pages:
            async for page in pages:
                await calls.send_all(stream, encoder.encode_items(page))

    async def _notes(self, stream: Stream) -> None:
        query = await calls.request(stream, v1.Query)
        notes = await self._listener._notes(query.kind, read_query(query))
        await calls.send_all(stream, Encoder().encode_items(notes))

    async def _answer(self, kind: type[Question[Any]], stream: Stream) -> None:
        question = read_question(await calls.request(stream, v1.Question), kind)
        items = answer_items(await self._listener._ask(question))
        await calls.send_all(stream, Encoder().encode_items(items))

    async def _runs(self, stream: Stream) -> None:
        runs = [calls.convert(run, v1.RunInfo) for run in await self._listener.runs()]
        await stream.send(bytes(v1.RunList(runs)))
