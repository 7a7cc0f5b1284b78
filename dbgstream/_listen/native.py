"""The service that our own publishers call."""

import logging
import mmap
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import anyio

from .._core import limits
from .._core.errors import Error, ProtocolError, Unavailable, Unsupported
from .._core.events import EVIDENCE, check_index, check_text
from .._wire import proto
from .._wire.addresses import is_loopback
from .._wire.grpc.server import Handler
from .._wire.grpc.stream import Stream
from .._wire.messages import parse, v1
from .._wire.native import calls
from .._wire.native.batch import Decoder
from .._wire.native.ring import map_ring
from .._wire.tasks import race
from .hub import Hub
from .intake import Lane
from .jobs import Job
from .pauses import Hold

log = logging.getLogger("dbgstream")

_HELLO_SECONDS = 60
_RULES_PER_MESSAGE = 100


@dataclass
class _Attachment:
    """One Attach call, and the calls that carry its ticket. It ends with the last of them."""

    job: Job
    ring: mmap.mmap | None
    on_end: Callable[[], None]
    users: int = 0

    def __enter__(self) -> Self:
        self.users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self.users -= 1
        if not self.users:
            if self.ring:
                self.ring.close()
            self.on_end()


class NativeService:
    def __init__(self, hub: Hub, shared_memory: bool) -> None:
        self._hub, self._shared_memory = hub, shared_memory
        self._tickets: dict[str, _Attachment] = {}

    def handlers(self) -> dict[str, Handler]:
        methods = {
            "Attach": self._attach,
            "Publish": self._publish,
            "Pause": self._pause,
            "Fault": self._fault,
        }
        return {calls.INGEST + name: method for name, method in methods.items()}

    async def _read_hello(self, stream: Stream) -> tuple[v1.Hello, int]:
        with anyio.move_on_after(_HELLO_SECONDS):
            first = await calls.receive(stream, v1.FromJob)
            hello = first.hello
            if hello is None or not hello.publisher:
                raise ProtocolError("the first message must be a hello with a publisher id")
            if hello.version < 1:
                raise Unsupported(f"protocol version {hello.version} does not exist")
            for field in ("publisher", "run", "host", "launch"):
                check_text(field, getattr(hello, field))
            check_index("rank", hello.rank)
            return hello, first.step
        raise Unavailable("no hello came")

    async def _attach(self, stream: Stream) -> None:
        stream.limit = limits.CONTROL_MESSAGE_BYTES
        hello, step = await self._read_hello(stream)
        job = Job(hello.publisher, hello.run, hello.rank, hello.host, hello.pid, "native")
        job.launch, job.version = hello.launch, hello.version
        job = self._hub.jobs.meet(hello.publisher, job)
        ring = None
        is_local = stream.is_unix or is_loopback(stream.peer_host)
        if self._shared_memory and is_local and hello.ring_descriptor is not None:
            ring = map_ring(hello.pid, hello.ring_descriptor, hello.ring_secret)
        ticket = secrets.token_hex(16)
        attachment = _Attachment(job, ring, partial(self._record_if_lost, job))
        self._tickets[ticket] = attachment
        job.connections, job.step, job.rules_version = job.connections + 1, step, -1
        job.lost = False
        self._hub.intake.retract_lost(job)
        log.info("%s connected from %s, pid %d", job.label, job.host, job.pid)
        welcome = v1.Welcome(calls.VERSION, ticket, ring is not None)
        with attachment:
            try:
                await race(
                    partial(self._follow_progress, stream, job),
                    partial(self._send_rules, stream, job, welcome),
                )
            finally:
                del self._tickets[ticket]
                self._note_departure(job)

    def _note_departure(self, job: Job) -> None:
        job.connections -= 1
        owes_goodbye = job.version > 1 and not job.said_goodbye
        job.lost = owes_goodbye and not (job.connections or self._hub.closing)
        manner = " without a goodbye" if job.lost else ""
        log.info("%s left at step %d%s", job.label, job.step, manner)
        self._hub.rulebook.confirmed.notify()

    def _record_if_lost(self, job: Job) -> None:
        """Only after its last tensors have been read is its last step known."""
        if job.lost:
            self._hub.intake.mark_lost(job)

    async def _follow_progress(self, stream: Stream, job: Job) -> None:
        while (message := await stream.receive()) is not None:
            progress = parse(v1.FromJob, message)
            job.step, job.dropped_reported = progress.step, progress.dropped
            job.rules_version, job.queued = progress.rules_version, progress.queued
            job.trap, job.skipped = calls.short_text(progress.trap) or None, progress.skipped
            if progress.answer and progress.answer.id in job.trap_requests:
                job.trap_answers[progress.answer.id] = progress.answer
            self._hub.rulebook.confirmed.notify()
            if progress.goodbye:
                job.said_goodbye = True
                await stream.send(bytes(v1.ToJob(goodbye=True)))

    async def _send_rules(self, stream: Stream, job: Job, welcome: v1.Welcome) -> None:
        rulebook, update = self._hub.rulebook, v1.ToJob(welcome)
        told: set[int] = set()
        last_request = 0
        while True:
            version, rules = rulebook.version, rulebook.for_job(job)
            for rule in rules:
                if rule.id not in told:
                    update.added.append(calls.rule_message(rule))
                if len(update.added) == _RULES_PER_MESSAGE:
                    await stream.send(bytes(update))
                    update = v1.ToJob()
            current = {rule.id for rule in rules}
            update.removed, update.rules_version = list(told - current), version
            await stream.send(bytes(update))
            told, update = current, v1.ToJob()
            while rulebook.version == version:
                unsent = [number for number in job.trap_requests if number > last_request]
                if unsent:
                    last_request = unsent[0]
                    await stream.send(bytes(v1.ToJob(trap=job.trap_requests[last_request])))
                    continue
                await rulebook.changed.wait(calls.HEARTBEAT_SECONDS)
                if rulebook.version == version:
                    await stream.send()

    def _admit(self, stream: Stream) -> _Attachment:
        try:
            return self._tickets[stream.headers.get(calls.TICKET, "")]
        except KeyError:
            raise Unavailable("the call has no ticket of a live Attach call") from None

    async def _publish(self, stream: Stream) -> None:
        with self._admit(stream) as attachment:
            job = attachment.job
            lane, decoder = Lane(job, resends=True), Decoder(job.origin, attachment.ring)
            try:
                await race(
                    partial(self._read_batches, stream, lane, decoder),
                    partial(self._keep_acknowledging, stream, lane),
                )
            except Error:
                await self._acknowledge_the_rest(stream, lane)
                raise
            await self._acknowledge_the_rest(stream, lane)

    async def _read_batches(self, stream: Stream, lane: Lane, decoder: Decoder) -> None:
        intake = self._hub.intake
        while (message := await stream.receive()) is not None:
            intake.submit(lane, *await decoder.decode_in_turns(message))
            del message
            await intake.take_turn(lane)
        if not decoder.is_between_entries:
            raise ProtocolError("truncated tensor: the stream ended inside it")

    async def _acknowledge(self, stream: Stream, lane: Lane) -> None:
        # What a job sent just before it died is the most valuable: reading goes on without it.
        with suppress(Unavailable):
            await stream.send(proto.integer(1, lane.accepted), proto.integer(2, lane.job.seq or 0))

    async def _keep_acknowledging(self, stream: Stream, lane: Lane) -> None:
        acknowledged = 0
        while not lane.error:
            if lane.accepted == acknowledged:
                await lane.changed.wait()
            else:
                acknowledged = lane.accepted
                await self._acknowledge(stream, lane)

    async def _acknowledge_the_rest(self, stream: Stream, lane: Lane) -> None:
        await lane.settle()
        if lane.accepted:
            await self._acknowledge(stream, lane)
        if lane.error:
            raise lane.error

    async def _fault(self, stream: Stream) -> None:
        await self._hub.traps.serve_hold(self._admit(stream).job, stream)

    async def _await_release(self, stream: Stream, hold: Hold) -> None:
        """Meanwhile passes on requests to skip the step. One that is granted ends the pause."""
        while not (hold.ended or stream.lost):
            if hold.skip_answer is None:
                await stream.changed.wait()
                continue
            await stream.send(bytes(v1.Release(skip=True)))
            refusal = calls.short_text((await calls.receive(stream, v1.Hold)).refusal)
            hold.skip_answer.set_result(refusal)
            hold.skip_answer = None
            stream.changed.notify()
            if not refusal:
                return

    async def _pause(self, stream: Stream) -> None:
        stream.limit = limits.CONTROL_MESSAGE_BYTES
        job = self._admit(stream).job
        reader, event, began = calls.TensorReader(job.origin), None, time.monotonic()
        while event is None:
            part = await calls.receive(stream, v1.Hold)
            event = reader.add(part.batch)
        read_only = part.read_only[: limits.KIB]
        if event.op == EVIDENCE:  # a job of an earlier release pauses at these
            read_only = "it is the trap's saved copy, not the job's own tensor"
        with self._hub.holds.hold(
            job, event, part.rules, stream.changed, read_only, part.can_skip
        ) as hold:
            hold.deadline = time.monotonic() + self._hub.break_timeout
            if part.timeout is not None:
                hold.deadline = min(hold.deadline, began + part.timeout)
            with anyio.move_on_after(self._hub.break_timeout):
                await self._await_release(stream, hold)
        is_sent = False
        try:
            for message in calls.wrap_tensor(hold.edit, 1) if hold.edit else ():
                await stream.send(*message)
            await stream.send(bytes(v1.Release(done=True, step=hold.step)))
            is_sent = True
            # The job half-closes when it has the edit, and resets the call if it gave up first.
            if hold.edit:
                answer = await stream.receive()
                refusal = None if answer is None else parse(v1.Hold, answer).refusal[: limits.KIB]
                hold.refusal.set_result(refusal)
        except Unavailable:
            if stream.lost or not is_sent:
                hold.refusal.set_result(
                    f"the job had left {event.name!r}, and did not get the edit"
                )
            raise
