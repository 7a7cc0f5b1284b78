"""Checks the fetches of a publisher's runs, and has the bad ones explained in the background.

Invariants:
- A publisher has one trap, whatever its executors, and that replays one run at a time.
- A bad run is replayed or counted. One with new symptoms is always replayed.
- A step has at most one report, since its evidence is found by step and name.
- A replay's task begins in the context of its run, and so sends under that run's request.
- All state here belongs to the event loop.
"""

import asyncio
import contextvars
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..._adapt import guard
from ..._adapt.cases import Case, send_evidence
from ..._adapt.guard import log
from ..._adapt.sharing import Share
from ..._core import limits
from ..._core.finding import BadRequest
from ..._core.notes import NoteKind
from ..._core.policies import TrapRequest
from ..._diagnose import graph_runs
from ..._diagnose.graph_runs import Allowance, Badness
from ..._diagnose.ledger import LISTED_REPEATS, MOST_REPORTS, Ledger, Reported
from ..._publish import Publisher
from ..._wire import tasks
from ..model._nodes import Output
from ._explain import BadRun, explain, unexplained
from ._finite import FINITE, badness, floats_in
from ._plan import Plan
from ._replay import name_of
from ._tape import Tape

T = TypeVar("T")

# After a burst, replays take this share of one core.
_BURST, _SHARE = 8, 0.02
_LEAST_REPLAY_SECONDS = 0.002
_MOST_SYMPTOMS = 32
_NAMED_REQUESTS, _KEPT_REQUESTS = 5, 256
_KEPT_STEPS = 1024
_WAITING_BYTES = 512 * limits.MIB
# A request that repeats a fault gets a report of its own, as often as this allows.
_REPEAT_REPORTS, _REPEAT_REPORT_SECONDS = MOST_REPORTS, 60
# More than this is checked or copied in a thread. NumPy is slow on narrow floats.
_INLINE_ELEMENTS, _NARROW_COST = 1 << 20, 8
_INLINE_BYTES = limits.MIB
_DELIVERY_SECONDS = 10.0
_COVERAGE_SECONDS, _COUNT_SECONDS = 5.0, 0.5

_traps: dict[Publisher, "Trap"] = {}
# The publishers that have had a run with no trap.
untrapped: weakref.WeakSet[Publisher] = weakref.WeakSet()


def trap_of(publisher: Publisher) -> "Trap":
    """For an open publisher."""
    if publisher not in _traps:
        _traps[publisher] = Trap(publisher)
    return _traps[publisher]


@dataclass
class _Symptoms:
    """The runs that had the same kinds of bad value in the same fetches."""

    replays: Allowance = field(default_factory=lambda: Allowance(_BURST))
    waiting: int = 0
    # What the latest replay showed.
    fault: Reported | None = None
    is_mask: bool = False
    # The runs that have had no replay, and are yet to be counted as the one or the other.
    spared: int = 0
    spared_steps: list[int] = field(default_factory=list)
    spared_requests: deque[BadRequest] = field(default_factory=lambda: deque(maxlen=_KEPT_REQUESTS))


class Trap:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher, self._share = publisher, Share(publisher, "graph")
        self._ledger = Ledger(0)
        self._symptoms: dict[Hashable, _Symptoms] = {}
        self._spared_faults = self._spared_masks = self._waiting_bytes = 0
        self._spared_requests: deque[str] = deque(maxlen=_NAMED_REQUESTS)
        self._unreported: deque[BadRequest] = deque(maxlen=_KEPT_REQUESTS)
        self._reported_steps: deque[int] = deque(maxlen=_KEPT_STEPS)
        self._repeat_reports = Allowance(_REPEAT_REPORTS, _REPEAT_REPORT_SECONDS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()
        self._closed = threading.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._is_on = True
        self._share.show_trap("continue", 0)
        publisher.adapter.on_trap_request(self._answer)
        publisher.adapter.on_closing(self._close)

    def _answer(self, request: TrapRequest) -> str | None:
        if request.on_fault not in (None, "continue"):
            return graph_runs.ONLY_CONTINUES
        self._is_on = request.on
        self._share.show_trap("continue" if request.on else None, 0)
        return None

    def new_tape(self) -> Tape | None:
        """For a run that begins. None if it is not to be checked."""
        if self._is_on:
            return Tape()
        self._ledger.missed(graph_runs.LIFTED)
        return None

    async def check(
        self,
        plan: Plan,
        is_fused: bool,
        step: int,
        tape: Tape,
        feeds: Mapping[Output, object],
        results: Sequence[object],
    ) -> None:
        """Returns as soon as the caller may have its results and change its feeds."""
        try:
            floats = [array for result in results for array in floats_in(result)]
            cost = sum(x.size * (_NARROW_COST if x.itemsize < 4 else 1) for x in floats)
            if cost > _INLINE_ELEMENTS:
                bad = await asyncio.to_thread(tuple, map(badness, results))
            else:
                bad = tuple(map(badness, results))
            if not floats:
                self._ledger.missed(graph_runs.NO_FLOATS)
            if max(bad, default=FINITE) != FINITE and not self._closed.is_set():
                shapes = [getattr(result, "shape", ()) for result in results]
                await self._take_up(BadRun(plan, is_fused, step, tape, bad, shapes), feeds, results)
        except Exception as error:
            self._fail(error)
        is_first = self._ledger.first_step is None
        self._ledger.checked(step)
        self._send_coverage_in(0 if is_first else _COVERAGE_SECONDS)

    async def _take_up(
        self, run: BadRun, feeds: Mapping[Output, object], results: Sequence[object]
    ) -> None:
        key: Hashable = run.plan.task.fetches, run.bad
        if key not in self._symptoms and len(self._symptoms) >= _MOST_SYMPTOMS:
            key = max(run.bad)
        is_new = key not in self._symptoms
        symptoms = self._symptoms.setdefault(key, _Symptoms())
        size = run.tape.size + sum(getattr(value, "nbytes", 0) for value in feeds.values())
        size += sum(getattr(result, "size", 0) for result in results)
        fits = self._waiting_bytes + size <= _WAITING_BYTES
        if not is_new and not (fits and symptoms.waiting < _BURST and symptoms.replays.take()):
            symptoms.spared_requests += self._as_request(run)
            symptoms.spared += 1
            symptoms.spared_steps[LISTED_REPEATS - 1 :] = [run.step]
            self._count_spared(symptoms)
            return
        if not fits:
            feeds, results, size = {}, (), 0
            run.tape.give_up(graph_runs.TOO_LARGE)
        copying = asyncio.get_running_loop().create_future()
        symptoms.waiting += 1
        self._waiting_bytes += size
        task = tasks.spawn(self._diagnose(run, key, size, copying), "a trap's replay")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            if size <= _INLINE_BYTES:
                run.copy_from(feeds, results)
            else:
                await asyncio.to_thread(run.copy_from, feeds, results)
        except BaseException:
            run.tape.give_up(graph_runs.INTERRUPTED)
            raise
        finally:
            if not copying.done():
                copying.set_result(None)

    def _as_request(self, run: BadRun) -> list[BadRequest]:
        """Empty outside requests."""
        request, fetch = self._publisher.current_request, run.plan.task.fetches[run.worst]
        return [] if request is None else [BadRequest(request, run.step, name_of(fetch))]

    async def _diagnose(
        self, run: BadRun, key: Hashable, size: int, copying: "asyncio.Future[None]"
    ) -> None:
        symptoms, case, is_known = self._symptoms[key], None, False
        ending = graph_runs.JOB_ENDED
        try:
            await copying
            async with self._turn:
                case, seconds = await asyncio.to_thread(_timed, explain, run, self._closed)
                is_known, symptoms.is_mask = True, case is None
                if case is not None and not self._enter(run, case, key):
                    case = None
                if case is not None:
                    seconds += (await asyncio.to_thread(_timed, self._save, case))[1]
            cost = max(seconds, _LEAST_REPLAY_SECONDS)
            symptoms.replays.interval = cost * len(self._symptoms) / _SHARE
        except Exception as error:
            ending = graph_runs.OWN_FAILURE
            self._fail(error)
        finally:
            if not is_known:
                case, symptoms.is_mask = unexplained(run, ending, summarizes=False), False
                if max(run.bad) == Badness(neg_inf=True):  # it may well be a mask
                    case = None
                    self._ledger.missed(graph_runs.MASK_UNKNOWN)
                elif not self._enter(run, case, key):
                    case = None
            if case is not None:
                self._publisher.note(NoteKind.TRAP, case.finding.to_json(), step=run.step)
            symptoms.waiting -= 1
            self._waiting_bytes -= size
            self._count_spared(symptoms)
            self._send_coverage_in(0 if case else _COUNT_SECONDS)

    def _enter(self, run: BadRun, case: Case, key: Hashable) -> bool:
        """Counts the fault, and says whether it is to be sent."""
        if run.step in self._reported_steps:
            self._ledger.missed(graph_runs.same_step_text(case.finding.module))
            return False
        if not self._deserves_report(case, key):
            self._unreported += self._as_request(run)
            return False
        self._reported_steps.append(run.step)
        return True

    def _deserves_report(self, case: Case, key: Hashable) -> bool:
        publisher, request = self._publisher, self._publisher.current_request
        case.change(run=publisher.run, rank=publisher.rank, request=request)
        reported = self._symptoms[key].fault = self._ledger.enter(case.finding, key)
        if reported is None:
            return False
        if not reported.is_sent:
            reported.is_sent = True
            log.error("dbgstream trap: %s", case.finding)
            return True
        reported.repeat(case.finding.step)
        return request is not None and self._repeat_reports.take()

    def _save(self, case: Case) -> None:
        if self._publisher.connected:
            send_evidence(case, self._publisher)
            return
        for feed in case.finding.evidence:  # they wait in the queue, as the report does
            self._publisher.adapter.save(feed.name, case.tensors[feed.name], case.finding.step)

    def _count_spared(self, symptoms: _Symptoms) -> None:
        if not symptoms.spared or (symptoms.waiting and not (symptoms.fault or symptoms.is_mask)):
            return
        if symptoms.is_mask:
            self._spared_masks += symptoms.spared
        else:
            self._spared_faults += symptoms.spared
            self._spared_requests += (each.request for each in symptoms.spared_requests)
            self._unreported += symptoms.spared_requests
            self._send_coverage_in(_COUNT_SECONDS)
            if symptoms.fault:
                symptoms.fault.count += symptoms.spared - len(symptoms.spared_steps)
                for step in symptoms.spared_steps:
                    symptoms.fault.repeat(step)
        symptoms.spared, symptoms.spared_steps = 0, []
        symptoms.spared_requests.clear()

    def _fail(self, error: Exception) -> None:
        guard.log_failure("a graph's trap", error)
        self._ledger.missed(graph_runs.FAILED)

    async def settle(self) -> None:
        """Waits for the replays that are due now, and sends the counts."""
        if self._tasks:
            await asyncio.wait(self._tasks)
        self._send_coverage_in(0)
        await asyncio.to_thread(self._publisher.adapter.deliver, _DELIVERY_SECONDS)

    def _send_coverage_in(self, seconds: float) -> None:
        if self._timer and seconds == _COVERAGE_SECONDS:
            return
        loop = asyncio.get_running_loop()
        if self._closed.is_set() or (self._timer and self._timer.when() < loop.time() + seconds):
            return
        if self._timer:
            self._timer.cancel()
        # It is about all runs, so it must not go out under one's request.
        context = contextvars.Context()
        if seconds:
            self._timer = loop.call_later(seconds, self._send_coverage, context=context)
        else:
            context.run(self._send_coverage)

    def _send_coverage(self, final: bool = False) -> None:
        self._timer = None
        if not self._publisher.connected:  # it would only wait in the queue, and be out of date
            self._send_coverage_in(_COVERAGE_SECONDS)
            return
        if self._publisher in untrapped:
            self._ledger.missed(graph_runs.UNTRAPPED)
        coverage = self._ledger.coverage()
        spared = self._spared_faults, self._spared_masks, self._spared_requests
        gaps = [*coverage.gaps, *graph_runs.spared_texts(*spared)]
        if any(symptoms.waiting for symptoms in self._symptoms.values()):
            gaps.append(graph_runs.UNDER_WAY)
        # Steps before the first run are no runs that went unchecked.
        start = coverage.first_step or 0
        coverage = replace(coverage, start_step=start, gaps=tuple(gaps), final=final)
        self._share.send_coverage(replace(coverage, bad_requests=tuple(self._unreported)))

    async def _close(self, seconds: float) -> None:
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=seconds)
        finally:
            self._closed.set()
            del _traps[self._publisher]
            if self._timer:
                self._timer.cancel()
            await tasks.stop(*self._tasks)
            contextvars.Context().run(self._send_coverage, final=True)


def _timed(function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """With the processor time that it took."""
    began = time.thread_time()
    return function(*arguments), time.thread_time() - began
