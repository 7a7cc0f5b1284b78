"""The service that TensorFlow calls. An error here fails its run, so few things are errors."""

import logging
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import anyio

from .._core import limits
from .._core.arrays import Bytes
from .._core.errors import Error, LimitExceeded, ProtocolError, Unavailable
from .._core.events import STATS_ONLY, Name, Note, TensorEvent
from .._core.notes import NoteKind
from .._core.rules import CLOSED, SHUT, STATS, Gate, RuleSet
from .._wire import proto
from .._wire.grpc.server import Handler
from .._wire.grpc.stream import Stream
from .._wire.tasks import Signal, race
from .._wire.tfdbg import debug_nodes
from .._wire.tfdbg import events as tfdbg
from .hub import Hub
from .intake import Lane
from .jobs import Job
from .tfdbg_gates import Conversation, GateBook
from .tfdbg_recall import recorded_keys
from .workers import Workers

if TYPE_CHECKING:
    from .._store import Recording

log = logging.getLogger("dbgstream")

_NUDGE_SECONDS, _NEXT_NUDGE_SECONDS = 1.0, 0.002
_LAST_RUN_SECONDS = 1.5
# Each run has a stream of its own, and nothing says when the program has ended.
_BETWEEN_RUNS_SECONDS = 5.0
_MOST_OWED = 256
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


class _JobState:
    def __init__(self) -> None:
        self.book = GateBook()
        self.seq = 0
        self.rules: RuleSet | None = None
        self.gates: dict[tfdbg.Key, Gate] = {}
        self.declared: dict[tfdbg.Key, Name] = {}  # in graphs, until their first tensor
        self.described: set[tfdbg.Key] = set()
        self.has_graph = self.has_recalled = self.runs_overlap = False


class TfdbgService:
    def __init__(self, hub: Hub, workers: Workers, recording: "Recording | None") -> None:
        self.hub, self.workers, self.recording = hub, workers, recording
        self._states: WeakKeyDictionary[Job, _JobState] = WeakKeyDictionary()

    def handlers(self) -> dict[str, Handler]:
        return {
            tfdbg.SERVICE + "SendEvents": lambda stream: _EventStream(self, stream).serve(),
            tfdbg.SERVICE + "SendTracebacks": partial(self._keep, NoteKind.TRACEBACK),
            tfdbg.SERVICE + "SendSourceFiles": partial(self._keep, NoteKind.SOURCES),
        }

    def meet(self, stream: Stream, metadata: dict[str, object]) -> tuple[Job, _JobState]:
        """TensorFlow does not say who it is: all its processes on a host and path are one job."""
        text = partial(tfdbg.text_field, metadata)
        run = text("run") or text("grpc_path") or "tensorflow"
        rank = tfdbg.whole_number(metadata, "rank", 0, 31)
        job = Job(f"tfdbg-{uuid.uuid4().hex}", run, rank, stream.peer_host, 0, "tfdbg", seq=0)
        job = self.hub.jobs.meet((run, rank, text("publisher") or stream.peer_host), job)
        return job, self._states.setdefault(job, _JobState())

    def submit(
        self, lane: Lane, state: _JobState, names: list[Name], items: list[TensorEvent | Note]
    ) -> None:
        job = lane.job
        for index, item in enumerate(items):
            state.seq += 1
            if isinstance(item, Note):
                origin = {"run": job.run, "rank": job.rank, "publisher": job.publisher}
                items[index] = replace(item, seq=state.seq, **origin)  # type: ignore[arg-type]
            else:
                item.run, item.rank, item.publisher = job.run, job.rank, job.publisher
                item.seq = state.seq
        self.hub.intake.submit(lane, [replace(n, run=job.run, rank=job.rank) for n in names], items)

    async def _keep(self, kind: str, stream: Stream) -> None:
        job, state = self.meet(stream, {})
        try:
            message = await stream.receive_one()
            layout = {1 if kind == NoteKind.SOURCES else 4: proto.MANY}
            await self.workers.run(proto.read, memoryview(message), layout, kind, limits.NAMES)
        except LimitExceeded as error:
            job.notice(f"its {kind} were not kept: {error}")
            log.warning("dbgstream: TensorFlow's %s were not kept: %s", kind, error)
        else:
            lane = Lane(job, resends=False)
            note = Note(kind, blob=bytes(message), step=job.step, wall_time=time.time())
            self.submit(lane, state, [], [note])
            await lane.settle()
        await stream.send()


class _EventStream:
    """The reader never sends and the replier never reads, so neither can block the other."""

    def __init__(self, service: TfdbgService, stream: Stream) -> None:
        self._service, self._hub, self._stream = service, service.hub, stream
        # TensorFlow itself, whose run would fail with the stream.
        self._is_tensorflow = "grpc-c++/" in stream.headers.get("user-agent", "")
        self._is_ours = False
        self._decoder = tfdbg.Decoder(forgiving=self._is_tensorflow)
        self._lane: Lane | None = None
        self._state = _JobState()
        self._talk = Conversation(self._state.book)
        self._has_gates = True
        self._step = self._messages = self._runs = 0
        # Graphs come before the metadata that says whose they are.
        self._graphs: list[tuple[Note, list[tuple[Name, bool]]]] = []
        self._names: list[Name] = []
        self._items: list[TensorEvent | Note] = []
        # Replies that the client waits for: ready ones, and tensors at breakpoints.
        self._owed: deque[bytes | tuple[TensorEvent, list[int]]] = deque()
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
        for owed in self._owed:  # a client that sent everything first may still read these
            await self._stream.send(owed if isinstance(owed, bytes) else b"")
        if self._lane:
            await self._lane.settle()
            last_word = self._has_gates and self._talk.close_run(self._rules(), self._gate_step)
            if last_word:
                await self._stream.send(last_word)
            if self._lane.error:
                raise self._lane.error

    def _join(self, metadata: dict[str, object]) -> Job:
        if self._lane is None:
            job, self._state = self._service.meet(self._stream, metadata)
            # TensorFlow's streams lack metadata only in eager mode, or where runs overlap.
            continues = self._state.runs_overlap or not self._is_tensorflow
            self._lane = Lane(job, resends=False)
            self._talk = Conversation(self._state.book, continues)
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
            self._service.submit(self._lane, self._state, names, items)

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
            await self._changed.until(lambda: len(self._owed) < _MOST_OWED)
        if self._decoder.unfinished:
            raise ProtocolError(
                f"truncated: {self._decoder.unfinished} chunked event(s) lack chunks"
            )

    async def _handle(self, message: Bytes) -> None:
        self._messages += 1
        if len(message) > _DECODED_IN_A_THREAD:
            decoded = await self._service.workers.run(self._decoder.decode, message)
        else:
            decoded = self._decoder.decode(message)
        for item in decoded:
            if not isinstance(item, Note):
                self._on_tensor(item)
            elif item.kind == NoteKind.GRAPH:
                await self._on_graph(item)
            else:
                await self._on_metadata(item)

    def _owe(self, reply: bytes | tuple[TensorEvent, list[int]]) -> None:
        self._owed.append(reply)
        self._changed.notify()

    async def _on_graph(self, note: Note) -> None:
        try:
            names = await self._service.workers.run(
                debug_nodes.watched, note.blob, note.data["device"]
            )
        except Error as error:
            log.warning("dbgstream: cannot read a graph, so its gates stay shut: %s", error)
            names = []
        self._graphs.append((note, names))
        held = sum(len(graph.blob) for graph, _ in self._graphs)
        if self._lane or len(self._graphs) > _MOST_HELD_GRAPHS or held > _MOST_HELD_BYTES:
            self._adopt_graphs()
        self._owe(b"")

    def _adopt_graphs(self) -> list[tfdbg.Key]:
        keys = []
        for note, names in self._graphs:
            job = self._join({})
            self._state.has_graph = True
            job.notices.pop(_NO_GRAPH_NOTICE, None)
            self._items.append(replace(note, step=self._step))
            for name, gated in names:
                keys.append(key := (name.name, name.slot, name.op))
                self._state.book.learn(key, gated)
                if key not in self._state.described and key in self._state.book.gated:
                    self._names.append(name)
                    self._state.declared[key] = name
                if gated and not self._has_gates:
                    job.notice(_PATH_NOTICE)
        self._graphs = []
        return keys

    async def _on_metadata(self, note: Note) -> None:
        job = self._join(dict(note.data))
        job.step = self._step = tfdbg.step_of(note.data)
        new_keys = self._adopt_graphs()
        self._items.append(replace(note, step=self._step))
        job.rules_version = self._hub.rulebook.version
        self._runs += 1
        self._state.runs_overlap |= self._runs > 1
        if not self._has_gates:
            self._owe(b"")
            return
        if self._is_tensorflow and not self._state.has_graph:
            job.notice(_NO_GRAPH_NOTICE)
            new_keys = await self._recall_graphs(job)
        self._owe(self._talk.open_run(self._rules(), self._gate_step, new_keys))

    async def _recall_graphs(self, job: Job) -> list[tfdbg.Key]:
        state, recording = self._state, self._service.recording
        if state.has_recalled or recording is None:
            return []
        state.has_recalled = True
        keys = await self._service.workers.run(recorded_keys, recording, job.run, job.rank)
        for key, (name, gated) in keys.items():
            state.book.learn(key, gated)
            if key in state.book.gated:
                state.declared.setdefault(key, name)
        return list(keys)

    def _on_tensor(self, tensor: tfdbg.Tensor) -> None:
        event, rules = tensor.event, self._rules()
        if self._graphs:
            self._adopt_graphs()
        state, key = self._state, (event.name, event.slot, event.op)
        if not tensor.has_step:
            event.step = self._step
        if key not in state.described:
            self._describe(key, event)
        gate = state.gates.get(key) or state.gates.setdefault(key, rules.gate(*key))
        if self._has_gates and self._talk.awaits_reply(key, not self._is_ours):
            breaking = gate.breaking_rules(event.step, lambda: event.stats)
            self._owe((event, breaking))
        # The job knows only open and shut, so the rest of a rule is applied here.
        if gate is not SHUT and tensor.gated and (self._is_ours or state.book.gated.get(key)):
            strength = gate.fixed or gate.decide(event.step, lambda: event.stats)
            if strength == CLOSED:
                return
            if strength == STATS and event.stats:  # worked out now, and kept without the value
                event.value, event.missing = None, STATS_ONLY
        self._items.append(event)

    def _describe(self, key: tfdbg.Key, event: TensorEvent) -> None:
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
            if await self._changed.until(lambda: self._owed, patience):
                patience = _NUDGE_SECONDS
                owed = self._owed[0]
                reply = owed if isinstance(owed, bytes) else await self._pause(*owed)
                self._owed.popleft()
                self._changed.notify()
            elif seen == self._messages and self._talk.suspects:
                reply = self._talk.nudge()
                # There may be thousands more. A needless reply does harm only at a real pause.
                if not self._talk.has_breakpoints:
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
            await self._changed.until(lambda: hold.ended, self._hub.break_timeout)
        key = event.name, event.slot, event.op
        return self._talk.leave_breakpoint(key, self._rules(), self._gate_step, bool(rules))
