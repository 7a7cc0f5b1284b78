"""What a recording must say that no job can: which jobs were lost, and what a full disk cost.

All of it is kept until it has been written, since writing is what may be failing.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._core.events import Note, TensorEvent
from .._core.notes import NoteKind
from .._store.catalog import Account
from .._store.recorder import Batch, Recorder
from .._wire.tfdbg.metadata import whole_number
from .._wire.workers import Workers
from .jobs import Job

_MOST_JOBS = 10_000


@dataclass
class _Debt:
    """What is still to be written of one job."""

    is_lost: bool | None = None  # None if there is no news
    given_up: int = 0  # tensors that nobody will send again
    # The seqs of tensors that the job will send again, if it lives. Its own queue bounds them.
    refused: list[int] = field(default_factory=list)
    # The count of missing tensors that the recording has, which the job's next entry voids.
    counted: int = 0
    counted_at_seq: int | None = None


class Losses:
    def __init__(self) -> None:
        self._debts: dict[Job, _Debt] = {}

    def __bool__(self) -> bool:
        return bool(self._debts)

    def mark_lost(self, job: Job) -> None:
        self._debt(job).is_lost = True

    def retract_lost(self, job: Job) -> None:
        self._debt(job).is_lost = False

    def refuse(self, job: Job, items: Sequence[TensorEvent | Note]) -> None:
        """They count as dropped until the job has sent them again."""
        refused = self._debt(job).refused
        newest = refused[-1] if refused else 0
        refused += [i.seq for i in items if isinstance(i, TensorEvent) and i.seq > newest]
        job.refused = len(refused)

    def give_up(self, job: Job, items: Sequence[TensorEvent | Note]) -> None:
        debt = self._debt(job)
        for item in items:
            if isinstance(item, TensorEvent):
                debt.given_up += 1
            elif item.kind == NoteKind.GAP:
                debt.given_up += whole_number(item.data, "dropped", 0, 48)

    def _debt(self, job: Job) -> _Debt:
        if job not in self._debts and len(self._debts) >= _MOST_JOBS:
            del self._debts[next(iter(self._debts))]
        return self._debts.setdefault(job, _Debt())

    async def write(self, recorder: Recorder, writer: Workers) -> None:
        """Only the task that writes the recording calls this, between its commits."""
        accounts, notes, paid = [], [], []
        for job, debt in list(self._debts.items()):
            debt.refused = [seq for seq in debt.refused if seq > (job.seq or 0)]
            job.refused = len(debt.refused)
            missing = job.missing if debt.refused else 0
            is_counted = not missing or (missing, job.seq) == (debt.counted, debt.counted_at_seq)
            if is_counted and debt.is_lost is None and not debt.given_up:
                if not (debt.refused and job.connections):
                    del self._debts[job]
                continue
            is_back = debt.is_lost is False
            accounts.append(Account(job.run, job.launch, job.rank, job.publisher, missing, is_back))
            if debt.is_lost:
                notes.append(Batch(job.launch, [_note(job, NoteKind.LOST)]))
            if debt.given_up:
                notes.append(Batch(job.launch, [_note(job, NoteKind.GAP, dropped=debt.given_up)]))
            paid.append((debt, debt.is_lost, missing, job.seq))
        if accounts:
            await writer.run(recorder.write_accounts, accounts, notes)
        for debt, is_lost, missing, seq in paid:
            debt.given_up, debt.counted, debt.counted_at_seq = 0, missing, seq
            if debt.is_lost == is_lost:  # else the job has come or gone meanwhile
                debt.is_lost = None


def _note(job: Job, kind: NoteKind, **data: int) -> Note:
    return Note(kind, data, b"", job.run, job.rank, job.publisher, job.step, 0, time.time())
