"""The methods that `Listener` and `Client` have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, NoReturn, TypeVar

from .._core import limits
from .._core.errors import Closed, InvalidArgument, NotFound, PauseEnded, Unavailable, Unsupported
from .._core.events import Name, Note, RunInfo, TensorEvent, check_choice, check_index, check_text
from .._core.policies import POLICIES, Policy, TrapRequest
from .._core.rules import ActiveRule, Mode, Rule
from .._core.runs import full_name
from .._core.selection import Selection, step_range
from .._core.status import Status, TrapAnswer
from .._core.vitals import VitalName, Vitals, no_such_series
from .._query.health import HealthMap
from .._query.history import History
from .._query.naming import pattern_for, tensor_meant
from .._query.neighbours import Neighbourhood
from .._query.occurrences import Found
from .._query.questions import (
    AskEvent,
    AskHealthMap,
    AskHistory,
    AskMainVitals,
    AskNeighbours,
    AskRequests,
    AskVitals,
    Question,
)
from .._query.requests import RequestPage
from .faults import POLL_SECONDS, Fault, TrapService
from .pauses import Breakpoints
from .subscriptions import OnFull, Subscription

T = TypeVar("T")


class _Block(AbstractAsyncContextManager[T]):
    """A context manager that says what it is, since it is easily taken for its iterator."""

    def __init__(self, method: str, manager: AbstractAsyncContextManager[T]) -> None:
        self._method, self._manager = method, manager
        self._is_used = False

    async def __aenter__(self) -> T:
        if self._is_used:
            raise Closed(f"this can be entered only once: call {self._method}() again")
        self._is_used = True
        return await self._manager.__aenter__()

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._manager.__aexit__(*exception)

    def __await__(self) -> NoReturn:
        raise InvalidArgument(f"use `async with x.{self._method}(...) as items`, then iterate")

    __aiter__ = __await__


class Control(ABC):
    async def watch(
        self,
        pattern: str,
        *,
        mode: Mode = "stats",
        when: str | None = None,
        every: int | None = None,
        slot: int | None = None,
        op: str | None = None,
        run: str | None = None,
        rank: int | None = None,
        request: str | None = None,
    ) -> ActiveRule:
        """Opens gates until `unwatch`. Returns once connected jobs have confirmed, or after 2 s.

        Cancelling it before the listener has answered removes the rule again.
        """
        return await self._watch(Rule(pattern, mode, when, every, slot, op, run, rank, request))

    async def unwatch(self, rule: ActiveRule | int) -> None:
        """Removes a rule, and ends the pauses that only it holds."""
        if isinstance(rule, ActiveRule):
            await self._unwatch(rule.id, rule)
        elif isinstance(rule, Rule):
            raise InvalidArgument("unwatch takes what watch returned, or a rule of status().rules")
        else:
            await self._unwatch(check_index("a rule id", rule, 0, 63), None)

    def subscribe(
        self,
        pattern: str = "*",
        *,
        mode: Mode | None = None,
        when: str | None = None,
        every: int | None = None,
        slot: int | None = None,
        op: str | None = None,
        run: str | None = None,
        rank: int | None = None,
        request: str | None = None,
        max_bytes: int = 256 * limits.MIB,
        on_full: OnFull = "raise",
    ) -> AbstractAsyncContextManager[Subscription]:
        """The events that arrive from now on. With `mode`, also opens gates while it lasts."""
        wanted = Rule(
            pattern, "stats" if mode is None else mode, when, every, slot, op, run, rank, request
        )
        check_choice("on_full", on_full, ("raise", "drop", "wait"))
        size = check_index("max_bytes", max_bytes, 1, 63)
        return _Block("subscribe", self._subscribe(wanted, mode is not None, size, on_full))

    def breakpoints(
        self,
        pattern: str,
        *,
        when: str | None = None,
        every: int | None = None,
        slot: int | None = None,
        op: str | None = None,
        run: str | None = None,
        rank: int | None = None,
        request: str | None = None,
    ) -> AbstractAsyncContextManager[Breakpoints]:
        """Pauses jobs at matching tensors while it lasts. Leaving it releases them."""
        rule = Rule(pattern, "break", when, every, slot, op, run, rank, request)
        return _Block("breakpoints", self._breakpoints(rule))

    async def set_trap(
        self, on: bool = True, *, on_fault: Policy | None = None, run: str | None = None
    ) -> list[TrapAnswer]:
        """Sets or lifts the trap of the connected jobs, and returns what each has answered.

        Without `on_fault` a job keeps its policy. A job has 5 s to answer.
        """
        if not isinstance(on, bool):
            raise InvalidArgument(f"on must be True or False, not {on!r}: a policy is on_fault=")
        if on_fault is not None:
            check_choice("policy", on_fault, POLICIES)
            if not on:
                raise InvalidArgument("a trap that is lifted has no policy")
        if run is not None:
            check_text("run", run)
        answers, failure = [], None
        services = await self._trap_services()
        for service in services:
            try:
                answers += await service.set_trap(TrapRequest(on, on_fault), run)
            except (Unavailable, Unsupported) as error:
                failure = error
        # One of several listeners may have just ended, or be too old and have no such job.
        if failure and (len(services) == 1 or await self._has_unanswered_job(answers, run)):
            for answer in answers:
                failure.add_note(
                    f"At another listener, {answer.run} rank {answer.rank}: {answer.outcome}"
                )
            raise failure
        return answers

    async def _has_unanswered_job(self, answers: list[TrapAnswer], run: str | None) -> bool:
        answered = {answer.publisher for answer in answers}
        return any(
            job.publisher not in answered and run in (None, job.run, full_name(job.run, job.launch))
            for job in (await self.status()).jobs
            if job.connected
        )

    async def faults(self, *, run: str | None = None) -> AsyncGenerator[Fault, None]:
        """Each fault that holds a job, now or later, once. Leaving the loop releases no job."""
        if run is not None:
            check_text("run", run)
        seen: set[str] = set()
        while services := await self._trap_services():
            # One launch's listener may end with its job, or be too old, while others serve.
            excused = (Unavailable, Unsupported) if len(services) > 1 else ()
            listed = {}
            for service in services:
                with suppress(*excused):
                    for status in await service.list_faults():
                        if run in (None, status.run, full_name(status.run, status.launch)):
                            listed[status.id] = service
            for identifier, service in listed.items():
                if identifier not in seen:
                    with suppress(PauseEnded, *excused):  # while the caller was busy with another
                        report = await service.get_fault(identifier)
                        if not report.ended:
                            yield Fault(report, service, self._select)
            seen = set(listed)
            await asyncio.sleep(POLL_SECONDS)

    async def names(
        self, pattern: str = "*", *, run: str | None = None, rank: int | None = None
    ) -> list[Name]:
        """What jobs have offered, open or not, with the dtype and shape first seen."""
        return await self._names(Selection(pattern, run=run, rank=rank))

    def events(
        self,
        pattern: str = "*",
        *,
        name: str | None = None,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
        slot: int | None = None,
        op: str | None = None,
        values: bool = True,
        nonfinite: bool = False,
        reverse: bool = False,
        limit: int | None = None,
    ) -> AsyncIterator[TensorEvent]:
        """As `Recording.events`, on the listener's recording or history."""
        where = pattern, name, run, rank, step_range(step), slot, op
        return self._select(Selection(*where, values, nonfinite, reverse, limit, request))

    async def notes(
        self,
        kind: str | None = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
    ) -> list[Note]:
        """As `Recording.notes`."""
        if kind is not None:
            check_text("kind", kind)
        return await self._notes(kind, Selection(run=run, rank=rank, request=request).at(step))

    async def vital_names(
        self, pattern: str = "*", *, run: str | None = None, rank: int | None = None
    ) -> list[VitalName]:
        """As `Recording.vital_names`."""
        found = await self._ask(AskVitals(Selection(pattern, run=run, rank=rank, limit=0)))
        return [VitalName(series.name, series.run, series.rank) for series in found]

    async def vitals(
        self,
        name: str,
        run: str | None = None,
        rank: int | None = None,
        *,
        step: int | range | None = None,
        limit: int | None = None,
    ) -> Vitals:
        """As `Recording.vitals`."""
        wanted = Selection(name=name, run=run, rank=rank, steps=step_range(step), limit=limit)
        found = await self._ask(AskMainVitals(wanted))
        if not found:
            raise no_such_series(name, await self.vital_names(run=run, rank=rank))
        return found[0]

    async def find(
        self,
        name: str,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
        iteration: int | None = None,
    ) -> Found:
        """The event that `dbgstream show` prints for `name[:slot[:op]]`, with its value."""
        return await self._ask(
            AskEvent(await self._meant(name, run, rank, step, request), iteration)
        )

    async def history(
        self,
        name: str,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
        iteration: int | None = None,
        buckets: int = 1000,
    ) -> History:
        """That tensor's statistics, pooled over at most `buckets` stretches of steps."""
        selection = await self._meant(name, run, rank, step, request)
        return await self._ask(AskHistory(selection, iteration, buckets=buckets))

    async def neighbours(
        self,
        name: str,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
        occurrence: int | None = None,
    ) -> Neighbourhood:
        """That tensor, its inputs and theirs, and its consumers, in one step."""
        selection = await self._meant(name, run, rank, step, request)
        return await self._ask(AskNeighbours(selection, occurrence=occurrence))

    async def health_map(
        self,
        pattern: str = "*",
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
        buckets: int = 200,
    ) -> HealthMap:
        """NaNs, infinities and magnitudes, by name and by stretch of steps."""
        selection = Selection(pattern, run=run, rank=rank, request=request).at(step)
        return await self._ask(AskHealthMap(selection, buckets=buckets))

    async def requests(
        self,
        pattern: str = "*",
        *,
        run: str | None = None,
        rank: int | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> RequestPage:
        """The newest `requests` that have events. The next page is `before` its `next_before`."""
        steps = None if before is None else range(check_index("before", before, 0, 63))
        selection = Selection(run=run, rank=rank, limit=limit, request=pattern).at(steps)
        return await self._ask(AskRequests(selection))

    async def _meant(
        self,
        text: str,
        run: str | None,
        rank: int | None,
        step: int | range | None,
        request: str | None,
    ) -> Selection:
        check_text("name", text)
        tensor = tensor_meant(text, await self.names(pattern_for(text), run=run, rank=rank))
        if tensor is None:
            raise NotFound(f"no job has offered the name {text!r}")
        return Selection(run=run, rank=rank, request=request).only(tensor).at(step)

    @abstractmethod
    async def _ask(self, question: Question[T]) -> T: ...

    @abstractmethod
    async def runs(self) -> list[RunInfo]:
        """As `Recording.runs`."""

    @abstractmethod
    async def status(self) -> Status:
        """Jobs, rules and pauses, now."""

    @abstractmethod
    async def _trap_services(self) -> Sequence[TrapService]:
        """One for each listener, and none once this one has closed."""

    @abstractmethod
    async def _watch(self, rule: Rule) -> ActiveRule: ...

    @abstractmethod
    async def _unwatch(self, number: int, expected: ActiveRule | None) -> None: ...

    @abstractmethod
    def _subscribe(
        self, wanted: Rule, opens_gates: bool, max_bytes: int, on_full: OnFull
    ) -> AbstractAsyncContextManager[Subscription]: ...

    @abstractmethod
    def _breakpoints(self, rule: Rule) -> AbstractAsyncContextManager[Breakpoints]: ...

    @abstractmethod
    async def _names(self, selection: Selection) -> list[Name]: ...

    @abstractmethod
    def _select(self, selection: Selection) -> AsyncIterator[TensorEvent]: ...

    @abstractmethod
    async def _notes(self, kind: str | None, selection: Selection) -> list[Note]: ...
