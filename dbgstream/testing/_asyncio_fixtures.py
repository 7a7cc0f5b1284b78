"""What `dbg_publisher` is made from: a fixture for each event loop that a test can run on."""

from collections.abc import AsyncIterator
from typing import Any, Literal

import pytest_asyncio


def _on_loop(scope: Literal["function", "class", "module", "package", "session"]) -> Any:
    @pytest_asyncio.fixture(loop_scope=scope, name=f"_dbg_publisher_{scope}")
    async def fixture(dbg_listener: Any) -> AsyncIterator[Any]:
        from ._publisher import DeliveringPublisher

        url = dbg_listener.url
        async with DeliveringPublisher(url, run="test", rank=0, on_full="wait") as publisher:
            await publisher.ready()
            yield publisher

    return fixture


on_function = _on_loop("function")
on_class = _on_loop("class")
on_module = _on_loop("module")
on_package = _on_loop("package")
on_session = _on_loop("session")
