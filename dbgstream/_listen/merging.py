"""Several listeners' statuses, subscriptions and breakpoints, as one.

Each listener numbers its own rules and pauses. A rule that several hold is shown once, under the
first one's number. Pauses get numbers that differ between listeners.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio

from .._core.errors import Error, Unavailable
from .._core.rules import ActiveRule, Rule, rule_fields
from .._core.status import Status
from .._wire import tasks
from .pauses import Breakpoints, Pause
from .subscriptions import OnFull, Subscription, weigh

log = logging.getLogger("dbgstream")

# Turns a pause's number on one listener into its number among all.
Renumber = Callable[[int], int]


def same_wish(one: ActiveRule, other: ActiveRule) -> bool:
    return rule_fields(one) == rule_fields(other) and one.attached == other.attached


def merged_status(parts: Mapping[Renumber, Status]) -> Status:
    statuses = list(parts.values())
    rules: list[ActiveRule] = []
    for status in statuses:
        rules += [r for r in status.rules if not any(same_wish(r, known) for known in rules)]
    pauses = [
        replace(pause, id=renumber(pause.id))
        for renumber, status in parts.items()
        for pause in status.pauses
    ]
    records = [status.record for status in statuses if status.record]
    failures = [f"{s.record}: {s.record_error}" for s in statuses if s.record_error]
    return Status(
        urls=tuple(url for status in statuses for url in status.urls),
        jobs=tuple(job for status in statuses for job in status.jobs),
        rules=tuple(rules),
        pauses=tuple(pauses),
        record=records[0] if len(records) == 1 else None,
        record_error="; ".join(failures) or None,
        faults=tuple(fault for status in statuses for fault in status.faults),
    )


@asynccontextmanager
async def merged_subscription(
    parts: Sequence[Subscription], max_bytes: int, on_full: OnFull
) -> AsyncIterator[Subscription]:
    whole = Subscription(Rule("*"), max_bytes, on_full, tasks.Signal())
    whole.rule = parts[0].rule

    async def pass_on(part: Subscription) -> None:
        counted = 0
        while events := await part._take(max_bytes // 16):
            whole.dropped += part.dropped - counted
            counted = part.dropped
            whole._push(events, weigh(events))
            await asyncio.sleep(0)
            await whole._room.until(lambda: not whole._holds_back)
        whole.dropped += part.dropped - counted

    async with _feeding(whole, [partial(pass_on, part) for part in parts]):
        yield whole


@asynccontextmanager
async def merged_breakpoints(parts: Mapping[Renumber, Breakpoints]) -> AsyncIterator[Breakpoints]:
    whole = Breakpoints(next(iter(parts.values())).rule)

    async def withdraw_when_ended(pause: Pause) -> None:
        await pause.wait_ended()
        whole._withdraw(pause.id)

    async def pass_on(renumber: Renumber, part: Breakpoints) -> None:
        failure = None
        async with anyio.create_task_group() as waiting:
            try:
                async for pause in part:
                    pause.id = renumber(pause.id)
                    whole._offer(pause)
                    waiting.start_soon(withdraw_when_ended, pause)
            except Error as error:
                failure = error  # raised below, or the task group would wrap it
        if failure:
            raise failure

    async with _feeding(whole, [partial(pass_on, *part) for part in parts.items()]):
        yield whole


@asynccontextmanager
async def _feeding(
    whole: Subscription | Breakpoints, sources: Sequence[Callable[[], Awaitable[None]]]
) -> AsyncIterator[None]:
    """`whole` ends with the last of its sources: one job's end must not end it for the others."""
    left = len(sources)

    async def feed(source: Callable[[], Awaitable[None]]) -> None:
        nonlocal left
        try:
            await source()
        except Error as error:
            if isinstance(error, Unavailable) and left > 1:
                log.warning("dbgstream: going on without one listener: %s", error)
            else:
                whole._end(error)
        finally:
            left -= 1
            if not left:
                whole._end()

    feeders = [tasks.spawn(feed(source), "reading from a listener") for source in sources]
    try:
        yield
    finally:
        whole._end()
        await tasks.stop(*feeders)
