"""Waiting for state to change, and tasks whose owner is an object."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

import anyio

log = logging.getLogger("dbgstream")
_MOST_PASSES = 16


class Signal:
    """Wakes those who wait, so that they look at some state again. For one event loop."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, timeout: float | None = None) -> None:
        """Until the next `notify`, or at most `timeout`."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters[waiter] = None
        timer = None if timeout is None else loop.call_later(timeout, _wake, waiter)
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """False if the time ran out first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not condition():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return False
            await self.wait(left)
        return True


# Wake-ups and yields so far, on any loop. Only ever a hint.
_activity = 0


def _wake(waiter: "asyncio.Future[None]") -> None:
    global _activity
    if not waiter.done():
        _activity += 1
        waiter.set_result(None)


async def breathe() -> None:
    """Lets other tasks run, in the middle of work."""
    global _activity
    _activity += 1
    await asyncio.sleep(0)


async def let_others_settle() -> None:
    """Yields while our tasks are busy: one message takes several passes of the loop."""
    idle = 0
    for _ in range(_MOST_PASSES):
        before = _activity
        await asyncio.sleep(0)
        idle = idle + 1 if before == _activity else 0
        if idle == 2:  # sockets are read after the ready tasks, so one pass shows nothing
            return


def spawn(work: Coroutine[Any, Any, None], name: str) -> "asyncio.Task[None]":
    """Starts a task whose result nobody awaits. If it fails, the log says so at once."""
    task = asyncio.create_task(work, name=f"dbgstream: {name}")
    task.add_done_callback(_log_failure)
    return task


def _log_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and task.exception():
        log.error("%s failed", task.get_name(), exc_info=task.exception())


async def stop(*tasks: "asyncio.Task[Any]") -> None:
    """Cancels the tasks and waits for them, even in a cancelled scope."""
    for task in tasks:
        task.cancel()
    with anyio.CancelScope(shield=True):
        await asyncio.gather(*tasks, return_exceptions=True)


async def race(*functions: Callable[[], Coroutine[Any, Any, object]]) -> None:
    """Runs them side by side until one ends. Raises its error as it is, not in a group."""

    async def run(function: Callable[[], Coroutine[Any, Any, object]]) -> None:
        try:
            await function()
        except Exception as error:
            errors.append(error)
        group.cancel_scope.cancel()

    errors: list[Exception] = []
    async with anyio.create_task_group() as group:
        for function in functions:
            group.start_soon(run, function)
    if errors:
        raise errors[0]
