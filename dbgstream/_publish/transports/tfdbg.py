"""A connection to a tfdbg server, such as TensorFlow's own listener.

That protocol has no acknowledgements, and gates arrive only in replies. So each step has a
stream that opens with core metadata, and its tensors count as sent when it ends with OK.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import anyio

from ..._core import limits
from ..._core.errors import Error, LimitExceeded, ProtocolError, Unavailable
from ..._core.events import Note, TensorEvent
from ..._core.notes import NoteKind
from ..._core.rules import BREAK, SHUT, VALUES, Gate, Trigger
from ..._wire.grpc.connection import Connection
from ..._wire.grpc.stream import Stream
from ..._wire.native.batch import Message
from ..._wire.native.entries import NOTE, Entry, from_entry
from ..._wire.tasks import race
from ..._wire.tfdbg import debug_nodes
from ..._wire.tfdbg.encoding import (
    CHUNK_BYTES,
    check_sendable,
    encode_graph,
    encode_metadata,
    encode_tensor,
    micros,
)
from ..._wire.tfdbg.metadata import core_metadata
from ..._wire.tfdbg.service import DISABLED, READ_WRITE, SERVICE, Key, decode_reply
from ..link import Link
from ..outbox import OVERHEAD, UNGATED
from ..session import HANDSHAKE_SECONDS, Breakpoint, Session

_OPEN, _BREAKING = Gate([Trigger(VALUES)]), Gate([Trigger(BREAK)])


class TfdbgSession(Session):
    wants_every_run = has_rules = True

    def __init__(self, link: Link, connection: Connection) -> None:
        self._link, self._connection = link, connection
        self._gates: dict[Key, Gate] = {}
        self._backlog: deque[Entry] = deque()
        self._flags: dict[int, int] = {}  # of the backlog, by seq
        self._written = self._begun = link.outbox.acknowledged
        self._overdue = self._abandoned = 0  # seqs that the job has given up waiting for
        self._replies = self._flushes_asked = self._flushes_done = self._flush_seq = 0
        self._flushes_closing = 0
        self._step = -1
        self._names_sent = 0
        self._graphs: dict[str, bytes] = {}
        self._follows_steps = True
        self._half_closed = False
        self._last_string_time = 0

    def gate(self, name: str, slot: int, op: str) -> Gate:
        return self._gates.get((name, slot, op), SHUT)

    def on_step(self) -> None:
        if self._follows_steps:
            self._link.wake()

    def check(self, entry: Entry) -> None:
        event = from_entry(entry)
        assert isinstance(event, TensorEvent)
        check_sendable(event)

    def start_flush(self) -> Callable[[], bool]:
        self._flushes_asked = number = self._flushes_asked + 1
        self._flush_seq = self._link.outbox.seq
        self._link.work.notify()
        return lambda: self._flushes_done >= number

    async def wait_for_gates(self, seq: int) -> None:
        self._follows_steps = False  # runs open the streams from now on
        if self._written >= self._overdue:  # a frozen listener costs one wait, not one a run
            await self._wait_until_written(seq, self._link.options.connect_timeout)
            if self._written < seq:
                self._overdue = seq

    async def pause(self, at: Breakpoint) -> None:
        seq = at.entry.seq
        try:
            await self._wait_until_written(seq, self._link.options.break_timeout)
        finally:
            if self._written < seq:
                self._abandoned = seq
                self._link.work.notify()

    async def _wait_until_written(self, seq: int, timeout: float) -> None:
        link = self._link
        await link.changed.until(lambda: self._written >= seq or link.session is not self, timeout)

    async def run(self) -> None:
        self._link.outbox.rewind()
        await race(self._keep_streaming, self._connection.wait_closed)
        raise Unavailable("Connection lost")

    def _refill(self) -> None:
        while not self._backlog and (parcel := self._link.outbox.take()):
            entries, self._flags = map(Entry._make, parcel.entries), parcel.flags
            self._backlog.extend(entry for entry in entries if entry.seq > self._written)

    def _is_flush_due(self) -> bool:
        return self._flushes_asked > self._flushes_done and self._written >= self._flush_seq

    def _has_stepped(self) -> bool:
        return self._follows_steps and self._step != self._link.gates.newest_step

    def _has_work(self) -> bool:
        self._refill()
        outbox = self._link.outbox
        # Only the end of a stream makes room.
        is_full = self._written > outbox.acknowledged and not outbox.has_room()
        return bool(self._backlog) or is_full or self._has_stepped() or self._is_flush_due()

    async def _keep_streaming(self) -> None:
        link = self._link
        while True:
            await link.work.until(self._has_work)
            first, self._half_closed = self._written + 1, False
            try:
                with self._connection.open(SERVICE + "SendEvents") as stream:
                    await race(partial(self._read, stream), partial(self._feed, stream))
            except (ProtocolError, LimitExceeded) as error:
                if self._begun < first:
                    raise
                # The server would refuse them again. It still holds the gates that it gave.
                self._written = max(self._written, self._begun)
                link.outbox.write_off(first, self._written)
                link.outbox.acknowledge(self._written)
                if self._is_flush_due():
                    self._flushes_done = self._flushes_asked
                link.fail(error)
            else:
                self._flushes_done = self._flushes_closing
                link.acknowledge(self._written)

    async def _read(self, stream: Stream) -> None:
        while (reply := await stream.receive()) is not None:
            changes = decode_reply(reply)
            for state, key in changes:
                if state == DISABLED:
                    self._gates.pop(key, None)
                elif state and (len(self._gates) < limits.NAMES or key in self._gates):
                    self._gates[key] = _BREAKING if state == READ_WRITE else _OPEN
            if changes:
                self._link.gates.invalidate()
            self._replies += 1
            self._link.work.notify()
        if not self._half_closed:
            raise Unavailable("the listener ended the stream early")

    async def _feed(self, stream: Stream) -> None:
        await self._open(stream)
        link, size = self._link, 0
        while size <= link.options.max_bytes // 2:
            await link.work.until(self._has_work)
            if self._is_flush_due() or not self._backlog:
                break
            entry = self._backlog[0]
            if self._needs_new_stream(entry):
                break
            self._backlog.popleft()
            size += len(entry.data) + OVERHEAD
            if not await self._send(stream, entry, self._flags.get(entry.seq, 0)):
                break
        # After a step, a flush also waits for the gates in the next stream's first reply.
        is_flush = self._is_flush_due() and not self._has_stepped()
        self._flushes_closing = self._flushes_asked if is_flush else self._flushes_done
        if is_flush:
            await self._send_graphs(stream)
        self._half_closed = True
        stream.end()
        await anyio.sleep_forever()

    def _needs_new_stream(self, entry: Entry) -> bool:
        if entry.header.form == NOTE:
            return entry.header.name == NoteKind.RUN
        return entry.step != self._step

    async def _open(self, stream: Stream) -> None:
        link, options = self._link, self._link.options
        given: Mapping[str, Any] = {}
        written = self._written
        self._step = self._backlog[0].step if self._backlog else link.gates.newest_step
        if self._backlog and self._backlog[0].header.form == NOTE:
            note = from_entry(self._backlog.popleft())
            assert isinstance(note, Note)
            written = note.seq
            if note.kind == NoteKind.RUN:
                given = note.data
        origin = {"run": options.run, "rank": options.rank, "publisher": self._link.publisher}
        metadata = core_metadata(self._step, {**given, **origin})
        metadata["grpc_path"] = link.address.path if link.address.host else ""
        with anyio.move_on_after(None if link.connected else HANDSHAKE_SECONDS) as handshake:
            await self._send_graphs(stream)
            await self._ask(stream, [encode_metadata(metadata, micros(time.time()))])
        if handshake.cancelled_caught:
            raise Unavailable("the listener did not answer the core metadata")
        self._written = written
        if not link.connected:
            link.connect(self)
        link.changed.notify()

    async def _send_graphs(self, stream: Stream) -> None:
        gates = self._link.gates
        graphs = gates.graphs
        if len(gates.keys) == self._names_sent and graphs is self._graphs:
            return
        offered = [key.name for key in gates.all_keys()]  # which only grows, at its end
        devices = {name.device for name in offered[self._names_sent :]}
        devices.update(d for d, graph in graphs.items() if graph is not self._graphs.get(d))
        self._names_sent, self._graphs = len(offered), graphs
        for device in sorted(devices):
            names = [name for name in offered if name.device == device]
            try:
                graph = debug_nodes.with_gates(graphs.get(device, b""), names)
            except Error as error:
                self._link.warn(
                    f"the declared graph is no GraphDef, so tfdbg gets only names: {error}"
                )
                graph = debug_nodes.with_gates(b"", names)
            if graph:
                now = micros(time.time())
                await self._ask(stream, list(encode_graph(graph, device, now)))

    async def _ask(self, stream: Stream, messages: list[Message], seq: int | None = None) -> bool:
        """Replies have no ids: the answer is the first one after the last message.

        For the tensor `seq` it waits only as long as a pause may last.
        """
        before, link = self._replies, self._link
        for message in messages:
            before = self._replies
            await stream.send(*message)
        await link.work.until(
            lambda: self._replies > before or self._abandoned == seq,
            None if seq is None else link.options.break_timeout,
        )
        return self._replies > before

    async def _send(self, stream: Stream, entry: Entry, flags: int) -> bool:
        """False if a breakpoint went unanswered, so that replies are now out of step."""
        event, answered = from_entry(entry), True
        if isinstance(event, TensorEvent):
            self._begun = event.seq
            stamp = micros(event.wall_time)
            # TensorFlow's server mixes up chunked strings that share a key and a time.
            if event.dtype == "string" and len(entry.data) > CHUNK_BYTES // 2:
                stamp = self._last_string_time = max(stamp, self._last_string_time + 1)
            extra = {"gated": False} if flags & UNGATED else {}
            try:
                messages = list(encode_tensor(event, stamp, extra))
            except Error as error:  # it was queued before the protocol was known
                self._link.warn(str(error))
                self._link.outbox.write_off(event.seq, event.seq)
            else:
                if self.gate(event.name, event.slot, event.op) is _BREAKING:
                    answered = await self._ask(stream, messages, event.seq)
                else:
                    for message in messages:
                        await stream.send(*message)
                    await asyncio.sleep(0)
        self._written = entry.seq
        self._link.changed.notify()
        return answered
