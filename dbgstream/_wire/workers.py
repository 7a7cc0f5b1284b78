"""Threads that a listener or a publisher owns, so that none outlives it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import anyio

from .._core.errors import Closed

T = TypeVar("T")


class Workers:
    def __init__(self, count: int, owner: str = "listener") -> None:
        self._owner = owner
        self._pool = ThreadPoolExecutor(count, "dbgstream")
        self._running: set[Future[Any]] = set()

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Cancelling this abandons the call, and `close` waits for it."""
        try:
            future = self._pool.submit(function, *arguments)
        except RuntimeError:
            raise Closed(f"the {self._owner} is closed") from None
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return await asyncio.wrap_future(future)

    async def close(self) -> None:
        try:
            self._pool.shutdown(wait=False, cancel_futures=True)
            running = map(asyncio.wrap_future, list(self._running))
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*running, return_exceptions=True)
        finally:
            self._pool.shutdown()
