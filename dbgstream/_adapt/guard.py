"""Keeps an adapter's failures from the job, and two adapters from seeing the same step."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from .._core.errors import Stopped

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("dbgstream")
# The functions of ours that have failed, and how. While there are any, no all-clear is given.
failures: set[tuple[str, type]] = set()


class _Place(threading.local):
    is_taken_over = False


_place = _Place()


def log_failure(place: str, error: Exception) -> None:
    if (place, type(error)) not in failures:
        failures.add((place, type(error)))
        log.error("dbgstream missed something in this step; the job goes on", exc_info=error)


def never_raises(function: Callable[P, T]) -> Callable[P, T | None]:
    """Only `Stopped` gets through. After any other error, logged once, the result is None."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Stopped:
            raise
        except Exception as error:
            log_failure(function.__qualname__, error)
            return None

    return guarded


@contextmanager
def taken_over() -> Iterator[None]:
    """Has the adapters of Keras's backends leave this thread alone."""
    before, _place.is_taken_over = _place.is_taken_over, True
    try:
        yield
    finally:
        _place.is_taken_over = before


def is_taken_over() -> bool:
    return _place.is_taken_over
