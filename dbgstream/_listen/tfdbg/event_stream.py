"""One `SendEvents` call, which is usually one run of a TensorFlow session.

The client waits for exactly one reply after each graph, after the core metadata, and after each
tensor at a breakpoint. Replies have no ids, so they leave in that order: a missing one hangs the
client, and an extra one makes it skip its next breakpoint.

The reader never sends and the replier never reads, so neither can block the other.
"""

import logging
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import anyio

from ..._core import limits
from ..._core.arrays import Bytes
from ..._core.errors import Error, ProtocolError, Unavailable
from ..._core.events import STATS_ONLY, Name, Note, TensorEvent
from ..._core.notes import NoteKind
from ..._core.rules import CLOSED, SHUT, STATS, RuleSet
from ..._wire.grpc.stream import Stream
from ..._wire.tasks import Signal, race
from ..._wire.tfdbg import debug_nodes
from ..._wire.tfdbg.decoding import Decoder, Tensor
from ..._wire.tfdbg.metadata import step_of
from ..._wire.tfdbg.service import Key
from ..intake import Lane
from ..jobs import Job
from .gates import StreamGates
from .jobs import JobState, TfdbgJobs
from .recall import recorded_keys

log = logging.getLogger("dbgstream")

_NUDGE_SECONDS, _NEXT_NUDGE_SECONDS = 1.0, 0.002
_LAST_RUN_SECONDS = 1.5
# Each run has a stream of its own, and nothing says when the program has ended.
_BETWEEN_RUNS_SECONDS = 5.0
_MOST_REPLIES = 256
_MOST_HELD_GRAPHS = 1024
_MOST_HELD_BYTES = 256 * limits.MIB
# Past this a message may hold millions of strings, which would stall the event loop.
_DECODED_IN_A_THREAD = 2 * limits.MIB
_MESSAGE_COST = 8 * limits.KIB
_PATH_NOTICE = "TensorFlow's gates and breakpoints do not work on a URL with a path"
_NO_GRAPH_NOTICE = (
    "it sent its graph before this listener started, so patterns open only the names that "
    "are in its recording or have arrived since; watch others by their exact names"
)
_EAGER_NOTICE = "it sends tensors outside a session run, where gates and breakpoints do not work"


class _Breakpoint(NamedTuple):
    """A tensor at which the client waits, and the break rules that fired on it."""

    event: TensorEvent
    rules: list[int]


class EventStream:
    def __init__(self, jobs: TfdbgJobs, stream: Stream) -> None:
        self._jobs, self._hub, self._stream = jobs, jobs.hub, stream
        # TensorFlow itself, whose run would fail with the stream.
        self._is_tensorflow = "grpc-c++/" in stream.headers.get("user-agent", "")
        self._is_ours = False
        self._decoder = Decoder(forgiving=self._is_tensorflow)
        self._lane: Lane | None = None
        self._state = JobState()
        self._gates = StreamGates(self._state.keys)
        self._has_gates = True
        self._step = self._messages = self._runs = 0
        # Graphs come before the metadata that says whose they are.
        self._graphs: list[tuple[Note, list[tuple[Name, bool]]]] = []
        self._names: list[Name] = []
        self._items: list[TensorEvent | Note] = []
        # Replies that the client waits for: ready ones, and tensors at breakpoints.
        self._replies: deque[bytes | _Breakpoint] = deque()
        self._changed = Signal()

    async def serve(self) -> None:
        try:
            await race(self._read, self._reply)
        finally:
            self._adopt_graphs()
            self._submit()
            if self._lane:
                self._lane.job.connections -= 1
                self._lane.job.expected_until = time.monotonic() + _BETWEEN_RUNS_SECONDS
        for due in self._replies:  # a client that sent everything first may still read these
            await self._stream.send(due if isinstance(due, bytes) else b"")
        if self._lane:
            await self._lane.settle()
            last_reply = self._has_gates and self._gates.close_run(self._rules(), self._gate_step)
            if last_reply:
                await self._stream.send(last_reply)
            if self._lane.error:
                raise self._lane.error

    def _join(self, metadata: dict[str, object]) -> Job:
        if self._lane is None:
            job, self._state = self._jobs.meet(self._stream, metadata)
            # TensorFlow's streams lack metadata only in eager mode, or where runs overlap.
            continues = self._state.runs_overlap or not self._is_tensorflow
            self._lane = Lane(job, resends=False)
            self._gates = StreamGates(self._state.keys, continues)
            self._is_ours = "publisher" in metadata
            self._has_gates = self._is_ours or not metadata.get("grpc_path")
            if not (metadata or continues or self._graphs):
                job.notice(_EAGER_NOTICE)
            self._step = job.step
            job.connections += 1
        return self._lane.job

    @property
    def _gate_step(self) -> int | None:
        """Our publisher does not wait for each step's gates, so `every` cannot shut them."""
        return None if self._is_ours else self._step

    def _rules(self) -> RuleSet:
        rules = self._hub.rulebook.set_for_job(self._join({}))
        if rules is not self._state.rules or len(self._state.gates) > limits.NAMES:
            self._state.rules, self._state.gates = rules, {}
        return rules

    def _submit(self) -> None:
        if self._lane and (self._names or self._items):
            names, items, self._names, self._items = self._names, self._items, [], []
            self._jobs.submit(self._lane, self._state, names, items)

    async def _read(self) -> None:
        try:
            await self._read_to_end()
        except Unavailable:
            if self._stream.lost or not (self._is_tensorflow and self._runs):
                raise
            # The listener is closing. A run that ends in time lives to meet the next one.
            self._stream.interrupt(None)
            with anyio.move_on_after(_LAST_RUN_SECONDS) as grace:
                await self._read_to_end()
            if grace.cancelled_caught:
                raise

    async def _read_to_end(self) -> None:
        message: Bytes | None
        while (message := await self._stream.receive()) is not None:
            burst = 0
            while message is not None:
                await self._handle(message)
                burst += len(message) + _MESSAGE_COST
                message = self._stream.poll() if burst < limits.MIB else None
            self._submit()
            if self._lane:
                await self._hub.intake.take_turn(self._lane)
            await self._changed.until(lambda: len(self._replies) < _MOST_REPLIES)
        if self._decoder.unfinished:
            raise ProtocolError(
                f"truncated: {self._decoder.unfinished} chunked event(s) lack chunks"
            )

    async def _handle(self, message: Bytes) -> None:
        self._messages += 1
        if len(message) > _DECODED_IN_A_THREAD:
            decoded = await self._jobs.workers.run(self._decoder.decode, message)
        else:
            decoded = self._decoder.decode(message)
        for item in decoded:
            if not isinstance(item, Note):
                self._on_tensor(item)
            elif item.kind == NoteKind.GRAPH:
                await self._on_graph(item)
            else:
                await self._on_metadata(item)

    def _queue_reply(self, reply: bytes | _Breakpoint) -> None:
        self._replies.append(reply)
        self._changed.notify()

    async def _on_graph(self, note: Note) -> None:
        try:
            names = await self._jobs.workers.run(
                debug_nodes.watched, note.blob, note.data["device"]
            )
        except Error as error:
            log.warning("dbgstream: cannot read a graph, so its gates stay shut: %s", error)
            names = []
        self._graphs.append((note, names))
        held = sum(len(graph.blob) for graph, _ in self._graphs)
        if self._lane or len(self._graphs) > _MOST_HELD_GRAPHS or held > _MOST_HELD_BYTES:
            self._adopt_graphs()
        self._queue_reply(b"")

    def _adopt_graphs(self) -> list[Key]:
        keys = []
        for note, names in self._graphs:
            job = self._join({})
            self._state.has_graph = True
            job.notices.pop(_NO_GRAPH_NOTICE, None)
            self._items.append(replace(note, step=self._step))
            for name, gated in names:
                key = name.name, name.slot, name.op
                keys.append(key)
                self._state.keys.learn(key, gated)
                if key not in self._state.described and key in self._state.keys.gated:
                    self._names.append(name)
                    self._state.declared[key] = name
                if gated and not self._has_gates:
                    job.notice(_PATH_NOTICE)
        self._graphs = []
        return keys

    async def _on_metadata(self, note: Note) -> None:
        job = self._join(dict(note.data))
        job.step = self._step = step_of(note.data)
        new_keys = self._adopt_graphs()
        self._items.append(replace(note, step=self._step))
        job.rules_version = self._hub.rulebook.version
        self._runs += 1
        self._state.runs_overlap |= self._runs > 1
        if not self._has_gates:
            self._queue_reply(b"")
            return
        if self._is_tensorflow and not self._state.has_graph:
            job.notice(_NO_GRAPH_NOTICE)
            new_keys = await self._recall_graphs(job)
        self._queue_reply(self._gates.open_run(self._rules(), self._gate_step, new_keys))

    async def _recall_graphs(self, job: Job) -> list[Key]:
        state, recording = self._state, self._jobs.recording
        if state.has_recalled or recording is None:
            return []
        state.has_recalled = True
        keys = await self._jobs.workers.run(recorded_keys, recording, job.run, job.rank)
        for key, (name, gated) in keys.items():
            state.keys.learn(key, gated)
            if key in state.keys.gated:
                state.declared.setdefault(key, name)
        return list(keys)

    def _on_tensor(self, tensor: Tensor) -> None:
        event, rules = tensor.event, self._rules()
        if self._graphs:
            self._adopt_graphs()
        state, key = self._state, (event.name, event.slot, event.op)
        if not tensor.has_step:
            event.step = self._step
        if key not in state.described:
            self._describe(key, event)
        gate = state.gates.get(key) or state.gates.setdefault(key, rules.gate(*key))
        if self._has_gates and self._gates.awaits_reply(key, not self._is_ours):
            breaking = gate.breaking_rules(event.step, lambda: event.stats)
            self._queue_reply(_Breakpoint(event, breaking))
        # The job knows only open and shut, so the rest of a rule is applied here.
        if gate is not SHUT and tensor.gated and (self._is_ours or state.keys.gated.get(key)):
            strength = gate.fixed or gate.decide(event.step, lambda: event.stats)
            if strength == CLOSED:
                return
            if strength == STATS and event.stats:  # worked out now, and kept without the value
                event.value, event.missing = None, STATS_ONLY
        self._items.append(event)

    def _describe(self, key: Key, event: TensorEvent) -> None:
        if len(self._state.described) < limits.NAMES:
            self._state.described.add(key)
            known = self._state.declared.pop(key, None) or Name(*key)
            self._names.append(
                replace(known, device=event.device, dtype=event.dtype, shape=event.shape)
            )

    async def _reply(self) -> None:
        # A client that has left is noticed by the reader, after all that it sent.
        patience = _NUDGE_SECONDS
        while True:
            seen = self._messages
            if await self._changed.until(lambda: self._replies, patience):
                patience = _NUDGE_SECONDS
                due = self._replies[0]
                reply = due if isinstance(due, bytes) else await self._pause(*due)
                self._replies.popleft()
                self._changed.notify()
            elif seen == self._messages and self._gates.suspects:
                reply = self._gates.nudge()
                # There may be thousands more. A needless reply does harm only at a real pause.
                if not self._gates.has_breakpoints:
                    patience = _NEXT_NUDGE_SECONDS
            else:
                patience = min(2 * patience, _NUDGE_SECONDS)
                continue
            with suppress(Unavailable):
                await self._stream.send(reply)

    async def _pause(self, event: TensorEvent, rules: list[int]) -> bytes:
        job = self._join({})
        event.run, event.rank, event.publisher = job.run, job.rank, job.publisher
        with self._hub.holds.hold(job, event, rules, self._changed) as hold:
            hold.deadline = time.monotonic() + self._hub.break_timeout
            await self._changed.until(lambda: hold.ended, self._hub.break_timeout)
        key = event.name, event.slot, event.op
        return self._gates.leave_breakpoint(key, self._rules(), self._gate_step, bool(rules))
