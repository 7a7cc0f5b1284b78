"""The publisher for async code."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError
from time import perf_counter
from types import TracebackType
from typing import Any, Self, TypeVar

from .._core.errors import Closed
from .._core.events import IDENTITY
from .._wire.tasks import let_others_settle
from .base import BasePublisher
from .emitter import Call
from .outbox import STRICT, UNGATED

T = TypeVar("T")
_SLICE_SECONDS = 0.001
_CALL_SECONDS = 30.0


class Publisher(BasePublisher):
    """Streams tensors to listeners. Use it in `async with`; docs/reference.md has the arguments.

    Leaving flushes for at most `close_timeout`, and raises `Undelivered` if a `publish` was lost.
    """

    _next_turn = 0.0
    _loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        await self._links.open(lingers=False)
        self._loop = asyncio.get_running_loop()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            while self._links.closing:
                await self._links.closing.pop(0)(self._options.close_timeout)
        finally:
            self._loop = None
            self._links.prepare_to_close()
            await self._links.close(raises=error is None)

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        loop = self._loop
        if loop is None or loop.is_closed() or asyncio._get_running_loop():
            return super()._call(coroutine)
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result(_CALL_SECONDS)
        except (CancelledError, TimeoutError):
            raise Closed("the publisher's event loop has stopped") from None

    async def ready(self) -> None:
        """Waits until every URL is connected and its rules are here, or raises `ConnectTimeout`."""
        await self._links.ready()

    async def _give_turn(self) -> None:
        """Lets the senders run, even in a job whose only awaits are its taps."""
        await let_others_settle()
        self._next_turn = perf_counter() + _SLICE_SECONDS

    def _is_quiet(self, name: object) -> bool:
        return type(name) is str and name in self._quiet

    async def tap(
        self,
        name: str,
        value: T,
        slot: int = 0,
        op: str = IDENTITY,
        device: str = "",
        iteration: int | None = None,
        wall_time: float | None = None,
        step: int | None = None,
        gated: bool = True,
        urls: Sequence[str] | None = None,
    ) -> T:
        """Offers `value`, and returns it or its edit. Never raises; drops when a queue is full.

        Cancelling it at a breakpoint ends the pause.
        """
        if perf_counter() > self._next_turn:
            request = self._gates.request()
            # A server's loop turns anyway, and a turn would put this request behind the others.
            if not (request and request._caller and gated and self._is_quiet(name)):
                step = self.current_step if step is None else step
                await self._give_turn()
        if type(name) is str and name in self._quiet and gated and op is IDENTITY and slot == 0:
            return value
        plain = wall_time is None and urls is None
        flags = 0 if gated else UNGATED
        if plain and self._emitter.try_fast(name, value, slot, op, device, iteration, step, flags):
            return value
        call = Call(name, slot, op, device, iteration, wall_time, step, gated, urls)
        result: T = await self._emitter.tap(call, value)
        return result

    async def publish(
        self,
        name: str,
        value: T,
        *,
        slot: int = 0,
        op: str = IDENTITY,
        device: str = "",
        iteration: int | None = None,
        wall_time: float | None = None,
        step: int | None = None,
        gated: bool = False,
        urls: Sequence[str] | None = None,
    ) -> T:
        """Queues `value`, waiting for the connection and for room, or raises.

        Once it is queued, cancelling does not take it back.
        """
        if perf_counter() > self._next_turn:
            step = self.current_step if step is None else step
            await self._give_turn()
        plain = wall_time is None and urls is None
        flags = STRICT if gated else STRICT | UNGATED
        if plain and self._emitter.try_fast(name, value, slot, op, device, iteration, step, flags):
            return value
        call = Call(name, slot, op, device, iteration, wall_time, step, gated, urls)
        result: T = await self._emitter.publish(call, value)
        return result

    async def begin_run(
        self, feeds: Iterable[str] = (), fetches: Iterable[str] = (), targets: Iterable[str] = ()
    ) -> None:
        """Says what a graph is about to run. A tfdbg listener answers with this run's gates."""
        for link, seq in self._announce_run(feeds, fetches, targets).items():
            await link.session.wait_for_gates(seq)

    async def flush(self, timeout: float | None = None) -> None:
        """Waits until every listener has acknowledged all that was queued before the call."""
        await self._links.flush(timeout)
