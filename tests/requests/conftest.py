import asyncio

import pytest

from dbgstream import Listener, Publisher, connect_sync


@pytest.fixture
async def listener(tmp_path):
    async with Listener(port=0, record=tmp_path / "runs") as listening:
        yield listening


@pytest.fixture
async def pub(listener):
    async with Publisher(listener.url, run="server") as publisher:
        await publisher.ready()
        yield publisher


@pytest.fixture
async def blocking(listener):
    """Opened and closed in a thread, since the listener needs the loop meanwhile."""
    publisher = await asyncio.to_thread(connect_sync, listener.url, run="threads")
    await asyncio.to_thread(publisher.ready)
    yield publisher
    await asyncio.to_thread(publisher.close)
