"""Which request a callback of compiled code works for.

XLA makes some callbacks in the thread that called the code, and others in threads of its own,
which know no request. So while a server has rules, its calls of code with callbacks take turns, and
each waits for its own end: a callback belongs to the call under way. A pause gives up the turn.
Where that leaves calls of several requests, a callback gets no label, since a guess could lie.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._publish import SyncPublisher
from .._publish.requests import CURRENT, Requests, blocking_this_thread
from ._compat import tokens_of_last_call, wrap_calls_with_callbacks

# A tap that takes this long is paused, or waits for its listener.
_HELD_SECONDS = 0.1

publishers: weakref.WeakSet[SyncPublisher] = weakref.WeakSet()
_turn = threading.Lock()
# All by thread: the calls under way, the ends of those not waited for, and when taps began.
_calls: dict[int, Requests] = {}
_unfinished: dict[int, list[Any]] = {}
_taps: dict[int, float] = {}


@functools.cache
def follow_calls() -> None:
    wrap_calls_with_callbacks(_around_call)


def calling_requests() -> Requests | None:
    """In a callback. None if they cannot be told."""
    calls = _calls.copy()
    if threading.get_ident() in calls:
        return CURRENT.get()
    if _unfinished or not calls:
        return None
    first, *others = calls.values()
    return first if all(other == first for other in others) else None


@contextmanager
def tapping() -> Iterator[None]:
    _taps[threading.get_ident()] = time.monotonic()
    try:
        yield
    finally:
        _taps.pop(threading.get_ident(), None)


def _around_call(call: Callable[[], Any]) -> Any:
    thread = threading.get_ident()
    if thread in _calls or thread in _taps:  # from a callback
        return call()
    is_watched = any(publisher.adapter.has_watched_requests for publisher in list(publishers))
    has_turn = is_watched and _take_turn()
    try:
        if has_turn:
            for other, tokens in _unfinished.copy().items():
                _wait_for(tokens)
                if _unfinished.get(other) is tokens:
                    del _unfinished[other]
        _calls[thread] = CURRENT.get()
        with blocking_this_thread():
            result = call()
            if is_watched:
                _wait_for(tokens_of_last_call())
            else:
                _unfinished[thread] = tokens_of_last_call()
        return result
    finally:
        _calls.pop(thread, None)
        if has_turn:
            _turn.release()


def _take_turn() -> bool:
    """Code that waits for another call of its own must not hang: 10 s at most."""
    for _ in range(100):
        is_held = any(time.monotonic() - began > _HELD_SECONDS for began in list(_taps.values()))
        if _turn.acquire(timeout=0 if is_held else _HELD_SECONDS):
            return True
        if is_held:
            break
    return False


def _wait_for(tokens: list[Any]) -> None:
    for token in tokens:
        with suppress(RuntimeError):  # the job gets that error from the results
            token.block_until_ready()
