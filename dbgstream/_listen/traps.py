"""The listener's side of its jobs' traps: requests to them, and the faults that they hold.

- A hold is the job's. It lasts as long as its `Fault` call, and nothing here ends it but a
  decision that the job takes.
- Ranks of one launch that are held at one step are one fault, which ends with the last of them.
- The first decision goes to every rank, also to one that is held later.
"""

import itertools
import logging
import secrets
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from .._core.errors import Error, NotFound, PauseEnded, ProtocolError, Unavailable, Unsupported
from .._core.events import TensorEvent, full_name
from .._core.finding import SECOND_HAND, Finding
from .._core.policies import DECISIONS, Decision, TrapRequest
from .._core.status import FaultStatus, TrapAnswer, TrapOutcome
from .._wire.grpc.stream import Stream
from .._wire.messages import v1
from .._wire.native import calls
from .._wire.tasks import Signal
from .faults import FaultReport
from .jobs import Job, Jobs
from .rulebook import Rulebook

log = logging.getLogger("dbgstream")
_ANSWER_SECONDS = 5.0
# Below a client's patience for one answer.
_JOB_SECONDS = 45.0
# The rank that shows its fault first may only have received the NaN from another.
_GATHERING_SECONDS = 0.5
_ENDED_KEPT = 100


class _HeldRank:
    """One `Fault` call."""

    def __init__(self, job: Job, stream: Stream, first: v1.FaultReport) -> None:
        self.job, self._stream = job, stream
        self.finding = calls.decode_finding(first.finding)
        if not first.seconds_left >= 0:
            raise ProtocolError(f"a job cannot be held for {first.seconds_left} s")
        self.deadline = time.monotonic() + first.seconds_left
        self.ended = False
        self.decision: Decision | None = None
        self._changed = Signal()
        self._asking = anyio.Lock()
        self._lookup = 0
        self._reader = calls.TensorReader(job.origin)
        self._answer: TensorEvent | Error | None = None

    async def follow(self) -> None:
        """Reads the job's reports until it goes on."""
        try:
            while not (report := await calls.receive(self._stream, v1.FaultReport)).ended:
                if report.lookup and report.lookup == self._lookup:  # else its asker has given up
                    self._take_answer(report)
            self.decision = report.decision if report.decision in DECISIONS else None
        finally:
            self.ended = True
            self._changed.notify()

    def _take_answer(self, report: v1.FaultReport) -> None:
        if report.refusal:
            self._answer = (NotFound if report.not_found else Unsupported)(report.refusal)
        else:
            self._answer = self._reader.add(report.batch)
        self._changed.notify()

    async def read_tensor(self, name: str) -> TensorEvent:
        with anyio.move_on_after(_JOB_SECONDS):
            async with self._asking:
                self._lookup += 1
                self._reader, self._answer = calls.TensorReader(self.job.origin), None
                await self.send(v1.FaultRequest(v1.Lookup(self._lookup, name)))
                await self._changed.until(lambda: self._answer or self.ended)
                if isinstance(self._answer, TensorEvent):
                    return self._answer
                raise self._answer or PauseEnded("the job is no longer held")
        raise Unavailable(f"{self.job.label} did not send {name!r} in {_JOB_SECONDS:g} s")

    async def send(self, request: v1.FaultRequest) -> None:
        with suppress(Unavailable):  # `follow` notices
            await self._stream.send(bytes(request))


@dataclass(eq=False)
class _Fault:
    ranks: list[_HeldRank] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    since: float = field(default_factory=time.time)
    listed_from: float = field(default_factory=lambda: time.monotonic() + _GATHERING_SECONDS)
    chosen: Decision | None = None

    def report(self) -> FaultReport:
        first = min(self.ranks, key=lambda rank: _blame_order(rank.finding))
        held = [rank for rank in self.ranks if not rank.ended]
        deadline = min((rank.deadline for rank in held), default=0)
        status = FaultStatus(
            id=self.id,
            run=first.job.run,
            step=first.finding.step,
            ranks=tuple(sorted({rank.job.rank for rank in held or self.ranks})),
            publishers=tuple(rank.job.publisher for rank in held),
            summary=first.finding.summary,
            since=self.since,
            launch=first.job.launch,
            seconds_left=max(deadline - time.monotonic(), 0),
        )
        return FaultReport(status, first.finding, not held, _common_decision(self.ranks))


def _blame_order(finding: Finding) -> tuple[bool, int, int]:
    return finding.cause in SECOND_HAND, finding.position, finding.rank


def _common_decision(ranks: list[_HeldRank]) -> Decision | None:
    decisions = {rank.decision for rank in ranks}
    return decisions.pop() if len(decisions) == 1 else None


class Traps:
    """A `TrapService` for the listener's own jobs."""

    def __init__(self, jobs: Jobs, rulebook: Rulebook) -> None:
        self._jobs, self._rulebook = jobs, rulebook
        self._request_ids = itertools.count(1)
        self._open: dict[tuple[str, str, int], _Fault] = {}  # by run, launch and step
        self._ended: deque[FaultReport] = deque(maxlen=_ENDED_KEPT)
        self._changed = Signal()

    async def set_trap(self, request: TrapRequest, run: str | None) -> list[TrapAnswer]:
        jobs = [
            job
            for job in self._jobs
            if job.connections and run in (None, job.run, full_name(job.run, job.launch))
        ]
        number = next(self._request_ids)
        asked = [job for job in jobs if job.version > 1]
        try:
            for job in asked:
                job.trap_requests[number] = v1.TrapRequest(number, request.on, request.on_fault)
            self._rulebook.changed.notify()  # they travel with the rules
            await self._rulebook.confirmed.until(
                lambda: all(number in job.trap_answers or not job.connections for job in asked),
                _ANSWER_SECONDS,
            )
            return [_trap_answer(job, job.trap_answers.get(number)) for job in jobs]
        finally:
            for job in asked:
                job.trap_requests.pop(number)
                job.trap_answers.pop(number, None)

    async def serve_hold(self, job: Job, stream: Stream) -> None:
        """Keeps a job's hold for as long as its call lasts."""
        rank = _HeldRank(job, stream, await calls.receive(stream, v1.FaultReport))
        key = job.run, job.launch, rank.finding.step
        fault = self._open.setdefault(key, _Fault())
        # A rank that has reconnected takes its own place.
        fault.ranks = [other for other in fault.ranks if not (other.ended and other.job is job)]
        fault.ranks.append(rank)
        log.info("%s is held at a fault in step %d", job.label, rank.finding.step)
        try:
            if fault.chosen:
                await rank.send(v1.FaultRequest(decision=fault.chosen))
            await rank.follow()
        finally:
            rank.ended = True
            log.info("%s is no longer held: %s", job.label, rank.decision or "no decision")
            if all(other.ended for other in fault.ranks):
                self._ended.append(self._open.pop(key).report())
            self._changed.notify()

    def statuses(self) -> list[FaultStatus]:
        return [fault.report().status for fault in self._open.values()]

    async def list_faults(self) -> list[FaultStatus]:
        now = time.monotonic()
        return [fault.report().status for fault in self._open.values() if now >= fault.listed_from]

    async def get_fault(self, fault: str) -> FaultReport:
        for report in self._ended:
            if report.status.id == fault:
                return report
        return self._find(fault).report()

    def _find(self, identifier: str) -> _Fault:
        for fault in self._open.values():
            if fault.id == identifier:
                return fault
        decisions = [report.decision for report in self._ended if report.status.id == identifier]
        raise PauseEnded(_went_on(decisions[0] if decisions else None))

    async def read_tensor(self, fault: str, name: str, rank: int) -> TensorEvent:
        for held in self._find(fault).ranks:
            if held.job.rank == rank and not held.ended:
                return await held.read_tensor(name)
        raise NotFound(f"rank {rank} is not held at this listener")

    async def decide(self, fault: str, decision: Decision) -> None:
        found = self._find(fault)
        held = [rank for rank in found.ranks if not rank.ended]
        found.chosen = found.chosen or decision
        with anyio.move_on_after(_JOB_SECONDS):
            for rank in held:
                await rank.send(v1.FaultRequest(decision=found.chosen))
            await self._changed.until(lambda: all(rank.ended for rank in held))
            if _common_decision(held) != decision:
                raise PauseEnded(_went_on(_common_decision(held)))
            return
        raise Unavailable(
            f"the job has not confirmed `{found.chosen}` in {_JOB_SECONDS:g} s; it may yet take it"
        )


def _went_on(decision: Decision | None) -> str:
    if decision is None:
        return "the job has ended or lost its connection, and has not confirmed a decision"
    return f"the job is no longer held: the decision was `{decision}`"


def _trap_answer(job: Job, answer: v1.TrapAnswer | None) -> TrapAnswer:
    outcome: TrapOutcome
    reason = ""
    if job.protocol == "tfdbg":
        outcome, reason = "refused", "it speaks TensorFlow's protocol, which has no such message"
    elif job.version < 2:
        outcome = "too old"
    elif answer is None:
        outcome = "unanswered"
    elif answer.no_model:
        outcome = "no model"
    elif answer.refusal:
        outcome, reason = "refused", calls.short_text(answer.refusal)
    else:
        outcome = "applied"
    return TrapAnswer(job.publisher, job.run, job.rank, outcome, reason, job.trap)
