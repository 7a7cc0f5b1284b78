import asyncio
import contextlib

from dbgstream import Listener, Publisher


class Session:
    """A listener, a publisher connected to it, and what has arrived."""

    def __init__(self, listener, publisher, events):
        self.listener, self.publisher, self._events = listener, publisher, events

    async def received(self):
        """The events since the last call. One of our own marks their end."""
        await self.publisher.publish("end of test", 0, urls=[self.listener.url])
        found = []
        async with asyncio.timeout(30):
            while (event := await anext(self._events)).name != "end of test":
                found.append(event)
        return found


@contextlib.asynccontextmanager
async def session(*other_urls, kind=Publisher, **options):
    async with (
        Listener(port=0, history=64 << 20) as listener,
        listener.subscribe("*") as events,
        kind([listener.url, *other_urls], **options) as publisher,
    ):
        yield Session(listener, publisher, events)
