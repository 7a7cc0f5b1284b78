"""A request, and how a task or thread knows which one it works for.

A request lives in the contexts that are inside it, so ids do not add up in memory.
Tasks inherit a context by themselves. Threads do not, so from the first request on, `Thread.start`
and `ThreadPoolExecutor.submit` are wrapped to hand over this one variable.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import Any, Protocol, Self, TypeVar

from .._core.errors import Closed

T = TypeVar("T")
# By the gate table of their publisher.
Requests = dict[object, "Request"]

_NONE: Requests = {}
CURRENT: ContextVar[Requests] = ContextVar("dbgstream_requests", default=_NONE)


class Caller(Protocol):
    """The client that waits for a request's answer."""

    has_left: bool
    loop_thread: int  # of the event loop that serves it, and other clients too

    async def wait_until_left(self) -> None:
        """On any event loop."""


class Request:
    """One unit of a server's work. Get one from `Publisher.request`, and use it in `with`."""

    # Most requests set none of these, and a server makes thousands a second.
    _caller: Caller | None = None
    _is_blocking_loop = False  # the loop's thread waits for another, which taps
    _counts: Counter[object] | None = None
    _token: Token[Requests] | None = None
    # The contexts of daemon threads, which lose the request when it ends.
    _lent: tuple[Requests, ...] = ()
    # A version of the gates, and which of its selective triggers apply here.
    _view = -1, 0

    def __init__(self, owner: object, id: str, step: int) -> None:
        self.id = id
        self.step = step
        self._owner = owner

    def __enter__(self) -> Self:
        if self._token is not None:
            raise Closed(f"{self!r} is in use: call request() for each `with`")
        self._token = CURRENT.set({**CURRENT.get(), self._owner: self})
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        token, self._token = self._token, None
        for requests in self._lent:
            requests.pop(self._owner, None)
        try:  # noqa: SIM105
            CURRENT.reset(token)  # type: ignore[arg-type]
        except ValueError:  # a generator that is finished in another context than it began in
            pass

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<Request {self.id!r}, step {self.step}>"


def call_in(requests: Requests, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    token = CURRENT.set(requests)
    try:
        return function(*args, **kwargs)
    finally:
        CURRENT.reset(token)


@contextmanager
def blocking_this_thread() -> Iterator[None]:
    """For a wait on taps that another thread makes for the current request."""
    thread, requests = threading.get_ident(), CURRENT.get().values()
    on_loop = [each for each in requests if each._caller and each._caller.loop_thread == thread]
    try:
        for request in on_loop:
            request._is_blocking_loop = True
        yield
    finally:
        for request in on_loop:
            request._is_blocking_loop = False


def _lend(requests: Requests) -> Requests:
    """A daemon is mostly a worker that goes on to serve other requests."""
    lent = {owner: request for owner, request in requests.items() if request._token}
    for request in list(lent.values()):
        request._lent += (lent,)
    return lent


@functools.cache
def follow_into_threads() -> None:
    plain_start, plain_submit = threading.Thread.start, ThreadPoolExecutor.submit

    @functools.wraps(plain_start)
    def start(thread: threading.Thread) -> None:
        requests = CURRENT.get()
        if requests and thread.ident is None:
            inherited = _lend(requests.copy()) if thread.daemon else requests
            plain_run = thread.run

            def run() -> None:
                del thread.run  # or the thread and its arguments would wait for the collector
                call_in(inherited, plain_run)

            thread.run = run  # type: ignore[method-assign]
        plain_start(thread)

    @functools.wraps(plain_submit)  # type: ignore[arg-type]
    def submit(pool: Any, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        requests = CURRENT.get()
        # A pool of interpreters shares no objects with this one.
        if not requests or type(pool).__module__ == "concurrent.futures.interpreter":
            return plain_submit(pool, function, *args, **kwargs)
        # The job belongs to the request. A worker that is started for it does not.
        job = functools.partial(call_in, requests, function)
        return call_in(_NONE, plain_submit, pool, job, *args, **kwargs)

    threading.Thread.start = start  # type: ignore[assignment,method-assign]
    ThreadPoolExecutor.submit = submit  # type: ignore[assignment,method-assign]
