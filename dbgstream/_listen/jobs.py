"""The publishers that a listener has met, and the names that they offer."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from .._core import limits, points
from .._core.events import Name, Note, TensorEvent
from .._core.notes import NoteKind
from .._core.status import JobStatus
from .._core.vitals import is_loss
from .._wire.messages import v1
from .._wire.native.calls import short_text
from .._wire.tfdbg.metadata import whole_number

_MOST_JOBS = 2000
_MOST_LOSSES = 16
_MOST_SYMPTOMS = 100
_NAMES_OF_A_SYMPTOM = 5
_MOST_NOTICES = 50


@dataclass
class _Mark:
    received: int = 0
    at: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Job:
    publisher: str
    run: str
    rank: int
    host: str
    pid: int
    protocol: str
    launch: str = ""
    version: int = 0  # of the native protocol
    connections: int = 0
    said_goodbye: bool = False
    lost: bool = False
    expected_until: float = 0.0  # it counts as connected until then, even with no connection
    step: int = 0
    received: int = 0
    # The highest seq accepted; None until it is known whether a recording has some.
    seq: int | None = None
    # Drops as the gap notes add up, and as the job last said, which is sooner.
    dropped: int = 0
    dropped_reported: int = 0
    # Tensors that wait in the job's queue, as it last said, and those that the recording refused.
    queued: int = 0
    refused: int = 0
    rules_version: int = -1
    # The rule of the breakpoint that asked for the next tensor.
    stepping_rule: int = 0
    trap: str | None = None
    skipped: int = 0
    # By id, for as long as someone waits for the answer.
    trap_requests: dict[int, v1.TrapRequest] = field(default_factory=dict)
    trap_answers: dict[int, v1.TrapAnswer] = field(default_factory=dict)
    last_edit: Note | None = None
    losses: dict[str, float] = field(default_factory=dict)  # the latest value of each
    symptoms: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)  # kinds and names
    names: dict[tuple[str, int, str], Name] = field(default_factory=dict)
    notices: dict[str, None] = field(default_factory=dict)
    # The rate is measured from the older, and the newer takes its place after a second.
    _older: _Mark = field(default_factory=_Mark)
    _newer: _Mark = field(default_factory=_Mark)

    @property
    def label(self) -> str:
        return f"{self.run} rank {self.rank}"

    @property
    def origin(self) -> tuple[str, int, str]:
        return self.run, self.rank, self.publisher

    @property
    def missing(self) -> int:
        """How many tensors are lost if the job sends nothing more."""
        waiting = max(self.queued, self.refused) if self.refused else 0
        return max(self.dropped, self.dropped_reported) + waiting

    def notice(self, text: str) -> None:
        """Keeps the first ones, and the latest."""
        text = short_text(text)
        if len(self.notices) >= _MOST_NOTICES and text not in self.notices:
            self.notices.popitem()
        self.notices[text] = None

    def account(self, events: Sequence[TensorEvent], notes: Iterable[Note]) -> None:
        self._roll()
        self.received += len(events)
        if events:
            self.step = events[-1].step
        for note in notes:
            if note.kind == NoteKind.GAP:
                self.dropped += whole_number(note.data, "dropped", 0, 48)
            elif note.kind == NoteKind.VITALS:
                self._note_losses(note)
            elif note.kind == NoteKind.SYMPTOM:
                self._note_symptom(note)
            elif note.kind == NoteKind.EDIT:
                self.last_edit = note
            elif note.kind == NoteKind.TRAP:
                self._blame_edit(note.step, note.data.get("summary"))
            elif note.kind == NoteKind.NOTICE:
                text = note.data.get("text")
                if not (note.data.get("edit_failed") and self._blame_edit(note.step, text)):
                    self.notice(str(text))

    def _note_losses(self, note: Note) -> None:
        vitals = points.of_note(note)
        if vitals:
            names, held = vitals
            for series in [at for at, name in enumerate(names) if is_loss(name)][:_MOST_LOSSES]:
                own = held.compress(held["series"] == series)
                if len(own) and (names[series] in self.losses or len(self.losses) < _MOST_LOSSES):
                    self.losses[names[series]] = float(own["value"][own["index"].argmax()])

    def _note_symptom(self, note: Note) -> None:
        kind, names = note.data.get("kind"), note.data.get("names")
        if isinstance(kind, str) and len(self.symptoms) < _MOST_SYMPTOMS:
            shown = names[:_NAMES_OF_A_SYMPTOM] if isinstance(names, list) else []
            self.symptoms.add((short_text(kind), tuple(short_text(str(name)) for name in shown)))

    def _blame_edit(self, step: int, fault: object) -> bool:
        """Tells of a fault in the step that was last edited. False if this is another step."""
        edit = self.last_edit
        if edit is None or edit.step != step:
            return False
        self.notice(f"the edit of {edit.data.get('name')} did not save step {step}: {fault}")
        return True

    def _roll(self) -> float:
        now = time.monotonic()
        if now - self._newer.at >= 1:
            self._older, self._newer = self._newer, _Mark(self.received, now)
        return now

    def status(self) -> JobStatus:
        now = self._roll()
        return JobStatus(
            *(self.publisher, self.run, self.rank, self.host, self.pid, self.protocol),
            connected=self.connections > 0 or now < self.expected_until,
            step=self.step,
            received=self.received,
            dropped=max(self.dropped, self.dropped_reported) if self.connections else self.missing,
            rate=(self.received - self._older.received) / max(now - self._older.at, 1e-3),
            notices=tuple(self.notices),
            launch=self.launch,
            lost=self.lost,
            trap=self.trap,
            skipped=self.skipped,
        )


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[object, Job] = {}
        self._name_count = 0

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    def meet(self, key: object, job: Job) -> Job:
        """The job already known by `key`, or else `job`."""
        if key not in self._jobs and len(self._jobs) > _MOST_JOBS:
            self._forget_one()
        return self._jobs.setdefault(key, job)

    def _forget_one(self) -> bool:
        for key, job in self._jobs.items():
            if not job.connections:
                self._name_count -= len(self._jobs.pop(key).names)
                return True
        return False

    def add_names(self, job: Job, names: Iterable[Name]) -> None:
        for name in names:
            key = name.name, name.slot, name.op
            if key not in job.names:
                if self._name_count >= limits.NAMES and not self._forget_one():
                    job.notice(f"names past the limit of {limits.NAMES} work, but are not listed")
                    return
                self._name_count += 1
            job.names[key] = name
