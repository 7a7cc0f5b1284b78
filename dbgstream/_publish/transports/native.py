"""A connection in the native protocol: rules and pauses on one socket, data on another."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio

from ..._core import limits
from ..._core.dtypes import Array
from ..._core.errors import Error, LimitExceeded, ProtocolError, RecordingError, Unavailable
from ..._core.policies import POLICIES, TrapRequest
from ..._core.rules import BREAK, ActiveRule, Gate, RuleSet, Trigger
from ..._wire import proto
from ..._wire.grpc.connection import Channel, Connection
from ..._wire.grpc.statuses import Unimplemented
from ..._wire.grpc.stream import Stream
from ..._wire.messages import parse, v1
from ..._wire.native import calls
from ..._wire.native.batch import Encoder, encode_names
from ..._wire.tasks import breathe, race
from ..gates import Key
from ..hold import Hold, refusal_of
from ..link import Link
from ..session import HANDSHAKE_SECONDS, Breakpoint, Session
from .native_holds import FaultCall

# Ticks, not seconds: a job that blocks its own loop for an hour has not lost its listener.
_SILENT_TICKS = 10
# A sender thread takes the interpreter from the job for each batch, so it lets them fill.
_LINGER_SECONDS = 0.02
_LINGER_BYTES = 256 * limits.KIB
# A listener that is slower than this finds the goodbye in its socket later.
_GOODBYE_SECONDS = 0.25
# A request may end before its next tensor, and nothing tells of that.
_MOST_STEPPING = 64


class NativeSession(Session):
    accepts_any_entry = flushes_midway = True

    def __init__(self, link: Link, control: Channel, lingers: bool) -> None:
        self._link, self._control, self._lingers = link, control, lingers
        self.ring = link.ring
        self._ticket: dict[str, str] = {}
        self._attach: Stream | None = None
        self._owes_goodbye = False
        self._by_id: dict[int, ActiveRule] = {}
        self._rules = RuleSet()
        self._rules_version = self._silent_ticks = 0
        self._stepping: tuple[Trigger, ...] = ()  # one for each request that is being stepped
        self._new_keys: dict[Key, None] = {}
        # Numbers of batches on the data stream; and, for those that end a parcel, its last seq.
        self._written = self._acknowledged = self._last_with_names = 0
        self._parcel_ends: deque[tuple[int, int]] = deque()
        self._is_writing_names = True

    def gate(self, name: str, slot: int, op: str) -> Gate:
        gate = self._rules.gate(name, slot, op)
        return Gate([*self._stepping, *gate.triggers]) if self._stepping else gate

    def on_declare(self, key: Key) -> None:
        is_first = not self._new_keys
        self._new_keys[key] = None
        if is_first:
            self._link.wake()

    def start_flush(self) -> Callable[[], bool]:
        return lambda: (
            not (self._new_keys or self._is_writing_names)
            and self._acknowledged >= self._last_with_names
        )

    async def run(self, dial: Callable[[], Awaitable[Connection]]) -> None:
        with await self._control.open(calls.INGEST + "Attach") as attach:
            attach.limit = limits.CONTROL_MESSAGE_BYTES
            with anyio.move_on_after(HANDSHAKE_SECONDS) as handshake:
                await self._greet(attach)
            if handshake.cancelled_caught:
                raise Unavailable("the listener did not answer the hello")
            with await dial() as data:
                self._attach = attach
                self._link.connect(self)
                await race(
                    partial(self._publish, data),
                    partial(self._follow_rules, attach),
                    partial(self._keep_watch, attach),
                    partial(self._follow_trap, attach),
                )

    async def _greet(self, attach: Stream) -> None:
        options = self._link.options
        who = self._link.publisher, options.run, options.rank, socket.gethostname(), options.pid
        hello = v1.Hello(calls.VERSION, *who, launch=options.launch)
        if self.ring:
            hello.ring_descriptor, hello.ring_secret = self.ring.descriptor, self.ring.secret
        await attach.send(bytes(v1.FromJob(hello, step=self._link.gates.newest_step)))
        update = await calls.receive(attach, v1.ToJob)
        if update.welcome is None:
            raise ProtocolError("the listener did not begin with a welcome")
        self._ticket = {calls.TICKET: update.welcome.ticket}
        self._owes_goodbye = self.takes_vitals = update.welcome.version > 1
        self.ring = self.ring if update.welcome.ring else None
        while not self._apply(update):
            update = await calls.receive(attach, v1.ToJob)

    def _apply(self, update: v1.ToJob) -> bool:
        """True if this completes a change of the rules."""
        for number in update.removed:
            self._by_id.pop(number, None)
        self._by_id.update((rule.id, calls.convert(rule, ActiveRule)) for rule in update.added)
        if len(self._by_id) > limits.RULES:
            raise LimitExceeded(f"the listener is past the rule limit {limits.RULES}")
        if update.rules_version is None:
            return False
        self._rules, self._rules_version = RuleSet(self._by_id.values()), update.rules_version
        self.periodic, self.has_rules = self._rules.periodic, bool(self._by_id)
        may_step = any(rule.mode == "break" for rule in self._rules.rules)
        self._set_stepping(self._stepping if may_step else ())
        self._link.hurry()
        return True

    async def _report(self, attach: Stream, answer: v1.TrapAnswer | None = None) -> None:
        link = self._link
        progress = v1.FromJob(
            rules_version=self._rules_version,
            step=link.gates.newest_step,
            dropped=link.outbox.dropped,
            queued=link.outbox.queued_tensors,
            goodbye=link.closing,
            trap=link.trap.policy or "",
            skipped=link.trap.skipped,
            answer=answer,
        )
        await attach.send(bytes(progress))

    async def say_goodbye(self) -> None:
        assert self._attach
        link = self._link
        with suppress(Unavailable):
            await self._report(self._attach)
            await link.changed.until(
                lambda: not self._owes_goodbye or link.session is not self, _GOODBYE_SECONDS
            )

    async def _follow_rules(self, attach: Stream) -> None:
        while (message := await attach.receive()) is not None:
            self._silent_ticks = 0
            if not message:
                continue
            update = parse(v1.ToJob, message)
            if self._apply(update):
                await self._report(attach)
            if update.trap:
                await self._report(attach, self._answer_trap_request(update.trap))
            if update.goodbye:
                self._owes_goodbye = False
                self._link.changed.notify()
        raise Unavailable("the listener has closed")

    def _answer_trap_request(self, request: v1.TrapRequest) -> v1.TrapAnswer:
        handler, policy = self._link.trap.on_trap_request, request.on_fault
        if handler is None:
            return v1.TrapAnswer(request.id, no_model=True)
        if policy is None or policy in POLICIES:
            refusal = refusal_of(partial(handler, TrapRequest(request.on, policy)))
        else:
            refusal = f"its dbgstream does not know the policy {policy!r}"
        return v1.TrapAnswer(request.id, refusal=calls.short_text(refusal or ""))

    async def _follow_trap(self, attach: Stream) -> None:
        """Tells the listener of each hold, and of each new policy."""
        link = self._link
        told: list[Hold] = []
        async with anyio.create_task_group() as group:
            while True:
                holds, policy = list(link.trap.holds), link.trap.policy
                for hold in holds:
                    if hold not in told:
                        group.start_soon(self._show_hold, hold)
                told = holds
                await link.news.wait()
                if link.trap.policy != policy:
                    with suppress(Unavailable):  # the reader ends the session
                        await self._report(attach)

    async def _show_hold(self, hold: Hold) -> None:
        link = self._link
        link.shown_holds.add(hold)
        try:
            while not hold.ended:
                with (
                    suppress(Unavailable),
                    await self._control.open(calls.INGEST + "Fault", self._ticket) as stream,
                ):
                    await FaultCall(stream, hold, link.news).run()
                # A proxy may have cut the call alone.
                await link.news.until(lambda: hold.ended, calls.HEARTBEAT_SECONDS)
        except Unimplemented:
            link.warn(f"{link.address.url} is too old to show a job that is held at a fault")
        except Error as error:
            link.warn(f"{link.address.url} cannot show the fault that holds the job: {error}")
        finally:
            link.shown_holds.discard(hold)
            link.changed.notify()

    async def _keep_watch(self, attach: Stream) -> None:
        while self._silent_ticks < _SILENT_TICKS:
            with anyio.move_on_after(calls.HEARTBEAT_SECONDS):
                await self._report(attach)
            await asyncio.sleep(calls.HEARTBEAT_SECONDS)
            self._silent_ticks += 1
        raise Unavailable("the listener has stopped answering")

    async def _publish(self, data: Connection) -> None:
        while True:
            self._link.outbox.rewind()
            self._parcel_ends.clear()
            self._written = self._acknowledged = self._last_with_names = 0
            with self._link.gates.lock:
                self._new_keys = dict.fromkeys(self._link.gates.keys.values())
            try:
                with data.open(calls.INGEST + "Publish", self._ticket) as stream:
                    await race(partial(self._read_acks, stream), partial(self._write, stream))
            except RecordingError as error:  # rules and pauses go on while its disk is full
                self._link.fail(error)
            except (ProtocolError, LimitExceeded) as error:  # it would refuse that batch for ever
                self._link.outbox.write_off_oldest()
                self._link.fail(error)
            await asyncio.sleep(calls.HEARTBEAT_SECONDS)

    async def _write(self, stream: Stream) -> None:
        link, encoder = self._link, Encoder(ring=self.ring is not None)
        await self._write_names(stream)
        while True:
            if self._new_keys:
                await self._write_names(stream)
            parcel = link.outbox.take()
            if parcel is not None:
                for number, message in enumerate(encoder.encode(parcel.entries)):
                    if number:  # a listener that keeps up would never make `send` wait
                        await breathe()
                    await stream.send(*message)
                    self._written += 1
                self._parcel_ends.append((self._written, parcel.last.seq))
                del parcel, message  # or they would outlive their acknowledgement
                await breathe()
            elif not self._new_keys:
                await link.work.wait()
                continue
            if self._lingers:
                await link.work.until(self._is_worth_sending, _LINGER_SECONDS)

    def _is_worth_sending(self) -> bool:
        return time.monotonic() < self._link.hurry_until or self._link.outbox.holds(_LINGER_BYTES)

    async def _write_names(self, stream: Stream) -> None:
        with self._link.gates.lock:
            keys, self._new_keys = self._new_keys, {}
        self._is_writing_names = True
        for message in encode_names(key.name for key in keys):
            await stream.send(*message)
            self._last_with_names = self._written = self._written + 1
            await breathe()
        self._is_writing_names = False
        self._link.changed.notify()

    async def _read_acks(self, stream: Stream) -> None:
        stream.limit = limits.CONTROL_MESSAGE_BYTES
        while (message := await stream.receive()) is not None:
            self._acknowledged = proto.read(message, {1: proto.VARINT}, "ack").get(1, 0)
            seq = 0
            while self._parcel_ends and self._parcel_ends[0][0] <= self._acknowledged:
                _, seq = self._parcel_ends.popleft()
            self._link.acknowledge(seq)
        raise Unavailable("the listener has closed")

    async def pause(self, at: Breakpoint) -> None:
        step = Trigger(BREAK, request=at.entry.request, is_exact=True)
        if step in self._stepping:
            self._set_stepping(tuple(other for other in self._stepping if other != step))
        self._link.hurry()
        where = f"a pause at {at.entry.header.name!r}"
        try:
            with await self._control.open(calls.INGEST + "Pause", self._ticket) as stream:
                with anyio.move_on_after(self._link.options.break_timeout) as patience:
                    edit, steps = await self._hold(stream, at)
                if patience.cancelled_caught:
                    self._link.warn(f"{where} ran into break_timeout")
                    return
                if steps:
                    self._set_stepping((step, *self._stepping)[:_MOST_STEPPING])
                self._link.hurry()
                refusal = None if edit is None else await at.apply_edit(edit)
                if refusal:
                    with anyio.move_on_after(calls.HEARTBEAT_SECONDS):
                        await stream.send(bytes(v1.Hold(refusal=calls.short_text(refusal))))
                stream.end()  # with no refusal, this says that the edit was taken
                if edit is not None:
                    # Leaving resets the call, and a proxy would pass on only that.
                    with anyio.move_on_after(calls.HEARTBEAT_SECONDS):
                        await stream.receive()
        except Unavailable:
            pass
        except Error as error:
            self._link.warn(f"{where} failed: {error}")

    async def _hold(self, stream: Stream, at: Breakpoint) -> tuple[Array | None, bool]:
        """Waits for the release. Returns the edit, and whether to pause at the next tensor."""
        stream.limit = limits.CONTROL_MESSAGE_BYTES
        terms = v1.Hold(rules=at.rules, read_only=at.read_only, can_skip=bool(at.skip_update))
        terms.timeout = self._link.options.break_timeout
        fired = bytes(terms)
        for message in calls.wrap_tensor(at.entry, 1):
            await stream.send(*message, fired)
        reader, edit = calls.TensorReader(), None
        while not (release := await calls.receive(stream, v1.Release)).done:
            if not release.skip:
                edit = reader.add(release.batch)
            elif at.skip_update:
                refusal = calls.short_text(await at.skip_update() or "")
                await stream.send(bytes(v1.Hold(refusal=refusal)))
        if edit is None:
            return None, release.step
        tapped = at.entry.header
        if edit.value is None or (edit.dtype, edit.shape) != (tapped.dtype, tapped.shape):
            raise ProtocolError("the listener sent an edit of another dtype or shape")
        return edit.value, release.step

    def _set_stepping(self, stepping: tuple[Trigger, ...]) -> None:
        self._stepping, self.selective = stepping, (*stepping, *self._rules.selective)
        self._link.gates.invalidate()
