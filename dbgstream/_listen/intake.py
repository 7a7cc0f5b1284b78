"""From decoded items to the recording and the subscribers: in order, and each only once.

- With a recording, a submission is accepted, and so acknowledged and shown to subscribers, only
  after its commit. If that fails, a job that resends keeps it, and any other's is counted as lost.
- A job's `seq` only rises, and whatever is at or below it has been seen.
- One task writes. What waits for it is bounded by making the jobs that are ahead wait their turn.
"""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .._core import limits
from .._core.errors import Error, RecordingError
from .._core.events import Item, Name, Note, TensorEvent
from .._core.refs import TensorRef
from .._store.recorder import Batch, Recorder
from .._wire.tasks import Signal
from .._wire.workers import Workers
from .jobs import Job, Jobs
from .losses import Losses
from .subscriptions import OVERHEAD, Subscription, weigh

log = logging.getLogger("dbgstream")
_UNWRITTEN_BYTES = 64 * limits.MIB
# Half of a job's queue, so that it can fill the other half during the commit.
_GROUP_BYTES = 32 * limits.MIB
_RETRY_SECONDS = 1.0


class Lane:
    """One stream's submissions. With `resends`, its job sends again whatever is not accepted."""

    def __init__(self, job: Job, resends: bool) -> None:
        self.job, self.resends = job, resends
        self.submitted = self.accepted = 0
        self.error: Error | None = None
        self.changed = Signal()

    @property
    def is_broken(self) -> bool:
        return self.resends and self.error is not None

    async def settle(self) -> None:
        await self.changed.until(lambda: self.accepted == self.submitted or self.is_broken)


class _Submission(NamedTuple):
    lane: Lane
    names: Sequence[Name]
    items: Sequence[TensorEvent | Note]
    size: int


def _unseen(items: Sequence[TensorEvent | Note], seen: int) -> Sequence[TensorEvent | Note]:
    return items if not items or items[0].seq > seen else [i for i in items if i.seq > seen]


class Intake:
    def __init__(self, jobs: Jobs) -> None:
        self.subscriptions: set[Subscription] = set()
        self.room = Signal()
        self.record_error: str | None = None
        self._jobs = jobs
        self._recorder: Recorder | None = None
        self._is_promised = self._closing = self._is_writing = self._writer_stopped = False
        self._unwritten: list[_Submission] = []
        self._unwritten_bytes = 0
        self._arrived = Signal()
        self._losses = Losses()
        self._has_news = False  # of losses, since the last attempt to write them

    def record_with(self, recorder: Recorder, is_promised: bool) -> None:
        """Unless the recording `is_promised`, events are accepted even when it cannot take them."""
        self._recorder, self._is_promised = recorder, is_promised

    def submit(
        self, lane: Lane, names: Sequence[Name], items: Sequence[TensorEvent | Note]
    ) -> None:
        lane.submitted += 1
        if self._recorder is None:
            self._accept(_Submission(lane, names, items, 0))
            return
        size = OVERHEAD * (len(names) + len(items))
        for item in items:
            if isinstance(item, Note):
                size += len(item.blob)
            elif item.value is not None:
                size += weigh([item])[0] if item.dtype == "string" else item.value.nbytes
        self._unwritten.append(_Submission(lane, names, items, size))
        self._unwritten_bytes += size
        self._arrived.notify()

    def mark_lost(self, job: Job) -> None:
        """Records that the job has ended without a goodbye."""
        if self._recorder:
            self._losses.mark_lost(job)
            self._write_losses_soon()

    def retract_lost(self, job: Job) -> None:
        """Undoes `mark_lost`, also that of an earlier listener."""
        if self._recorder:
            self._losses.retract_lost(job)
            self._write_losses_soon()

    def _write_losses_soon(self) -> None:
        self._has_news = True
        self._arrived.notify()

    async def take_turn(self, lane: Lane) -> None:
        """Waits until the lane may read on. A lane with nothing unwritten is never starved."""

        def has_room() -> bool:
            if self._unwritten_bytes > _UNWRITTEN_BYTES and lane.accepted < lane.submitted:
                return lane.is_broken
            return self._closing or not any(s._holds_back for s in self.subscriptions)

        await asyncio.sleep(0)
        await self.room.until(has_room)

    def _accept(self, submission: _Submission) -> None:
        lane, job = submission.lane, submission.lane.job
        items = _unseen(submission.items, job.seq or 0)
        self._jobs.add_names(job, submission.names)
        if items:
            job.seq = items[-1].seq
            events = [item for item in items if type(item) is TensorEvent]
            has_notes = len(events) < len(items)
            job.account(events, [i for i in items if isinstance(i, Note)] if has_notes else ())
            if self.subscriptions and events:
                sizes = weigh(events)
                for subscription in self.subscriptions:
                    subscription._push(events, sizes)
        lane.accepted += 1
        lane.changed.notify()

    async def keep_writing(self, writer: Workers) -> None:
        """Each commit takes what arrived during the one before."""
        try:
            while True:
                patience = _RETRY_SECONDS if self._losses else None
                await self._arrived.until(lambda: self._unwritten or self._has_news, patience)
                self._is_writing = True
                if self._unwritten:
                    await self._commit(writer)
                await self._write_losses(writer)
                self._is_writing = False
                self.room.notify()
        finally:  # the end of `asyncio.run` cancels this before the listener has closed
            self._writer_stopped = True
            self.room.notify()

    async def _commit(self, writer: Workers) -> None:
        count = bisect_left(list(accumulate(s.size for s in self._unwritten)), _GROUP_BYTES) + 1
        taken, self._unwritten = self._unwritten[:count], self._unwritten[count:]
        group = [submission for submission in taken if not submission.lane.is_broken]
        error = None
        try:
            if await writer.run(self._write, group):
                self.record_error = None
        except Exception as failure:
            error = RecordingError(str(failure))
            if str(error) != self.record_error:
                log.error("dbgstream: %s", error, exc_info=not isinstance(failure, Error))
            self.record_error = str(error)
        for submission in group:
            if error:
                self._refuse(submission, error)
            if not submission.lane.is_broken:
                self._accept(submission)
                if self.subscriptions:
                    await asyncio.sleep(0)  # a whole group at once could overflow a keen reader
        self._unwritten_bytes -= sum(submission.size for submission in taken)
        self.room.notify()

    def _refuse(self, submission: _Submission, error: Error) -> None:
        lane, job = submission.lane, submission.lane.job
        items = _unseen(submission.items, job.seq or 0)
        if self._is_promised:
            lane.error = error
            lane.changed.notify()
        if lane.is_broken:
            self._losses.refuse(job, items)
            return
        self._losses.give_up(job, items)
        if self._is_promised:
            job.dropped += sum(isinstance(item, TensorEvent) for item in items)

    def _write(self, group: list[_Submission]) -> bool:
        """False if there was nothing new."""
        assert self._recorder
        batches = []
        seen: dict[Job, int] = {}
        for lane, names, entries, _ in group:
            job = lane.job
            if job.seq is None:
                job.seq = self._recorder.last_seq(job.publisher)
            fresh = _unseen(entries, seen.get(job, job.seq))
            items: list[Item] = [
                name for name in names if job.names.get(TensorRef.of(name)) != name
            ]
            items += fresh
            if fresh:
                seen[job] = fresh[-1].seq
            if items:
                batches.append(Batch(job.launch, items))
        if batches:
            self._recorder.write_batches(batches)
        return bool(batches)

    async def _write_losses(self, writer: Workers) -> None:
        assert self._recorder
        self._has_news = False
        try:
            await self._losses.write(self._recorder, writer)
        except Exception as failure:  # it is tried again
            if self.record_error is None:
                log.error("dbgstream: %s", failure, exc_info=not isinstance(failure, Error))
                self.record_error = str(failure)

    def stop_waiting_for_subscribers(self) -> None:
        self._closing = True
        self.room.notify()

    async def settle(self) -> None:
        """Waits until what has arrived is written, and with it the last count of losses."""
        if self._recorder:
            self._write_losses_soon()

        def is_idle() -> bool:
            return not (self._unwritten_bytes or self._has_news or self._is_writing)

        await self.room.until(lambda: self._writer_stopped or is_idle())
