"""The publisher of an async test."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from .._publish import Publisher

DELIVERY_TIMEOUT = 60.0


class _Delivering(Publisher):
    """Sends each tensor before returning.

    An assertion blocks the test's loop, and so could neither see nor wait for a queued tensor.
    """

    async def tap(self, *args: Any, **kwargs: Any) -> Any:
        return await self._delivered(await super().tap(*args, **kwargs))

    async def publish(self, *args: Any, **kwargs: Any) -> Any:
        return await self._delivered(await super().publish(*args, **kwargs))

    async def _delivered(self, value: Any) -> Any:
        await self.flush(DELIVERY_TIMEOUT)
        return value


@asynccontextmanager
async def delivering_publisher(url: str) -> AsyncIterator[Publisher]:
    """One task owns it, since pytest-asyncio sets up and tears down a fixture in different ones."""
    ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    done = asyncio.Event()

    async def own() -> None:
        async with _Delivering(url, run="test", rank=0, on_full="wait") as publisher:
            await publisher.ready()
            ready.set_result(publisher)
            await done.wait()

    owner: asyncio.Future[Any] = asyncio.create_task(own())
    try:
        await asyncio.wait([ready, owner], return_when=asyncio.FIRST_COMPLETED)
        if ready.done():
            yield ready.result()
    finally:
        done.set()
        await owner
