"""Lets long work in a thread share the interpreter and the cores with the event loop."""

import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_HOLD_SECONDS = 0.0005

# Set for work in the background, whose kernels are to start no threads of their own.
ONE_THREAD = ContextVar("dbgstream_one_thread", default=False)


class GilSharer:
    """Lets go of the GIL now and then.

    Python hands it over only after 5 ms, and the event loop asks for it after every system call.
    """

    def __init__(self) -> None:
        self._deadline = time.perf_counter() + _HOLD_SECONDS

    def share(self) -> None:
        if time.perf_counter() > self._deadline:
            time.sleep(1e-6)
            self._deadline = time.perf_counter() + _HOLD_SECONDS


def sharing_gil(items: Iterable[T]) -> Iterator[T]:
    sharer = GilSharer()
    for item in items:
        yield item
        sharer.share()
