"""The publisher of an async test."""

from typing import Any

from .._publish import Publisher

DELIVERY_TIMEOUT = 60.0


class DeliveringPublisher(Publisher):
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
