"""What keeps the pause of one request from harming a server."""

import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from .._wire.tasks import race
from .requests import Request


class PausedRequests:
    """For any thread. A request counts once, however many of its tasks are paused."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._pauses: Counter[Request] = Counter()
        self._lock = threading.RLock()

    @contextmanager
    def admitted(self, request: Request | None, blocks: bool) -> Iterator[str | None]:
        """Gives the reason why the request must not pause, or None."""
        if request is None:
            yield None
        elif blocks and _is_on_servers_loop(request):
            yield (
                "a request was not paused, since a blocking tap on the server's event loop would "
                "hold them all: call it in a thread"
            )
        elif not self._enter(request):
            yield f"requests go on unpaused while {self._most} are paused (max_paused_requests)"
        else:
            try:
                yield None
            finally:
                self._leave(request)

    def _enter(self, request: Request) -> bool:
        with self._lock:
            if request not in self._pauses and len(self._pauses) >= self._most:
                return False
            self._pauses[request] += 1
            return True

    def _leave(self, request: Request) -> None:
        with self._lock:
            self._pauses[request] -= 1
            if not self._pauses[request]:
                del self._pauses[request]


def _is_on_servers_loop(request: Request) -> bool:
    caller = request._caller
    return request._is_blocking_loop or bool(caller and caller.loop_thread == threading.get_ident())


async def while_awaited(
    request: Request | None, pause: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Ends the pause when the request's client leaves."""
    caller = request._caller if request else None
    if caller is None:
        await pause()
    elif not caller.has_left:
        await race(pause, caller.wait_until_left)
