"""The publisher for code with no event loop. Its senders have a thread of their own."""

import asyncio
import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from .._core.errors import Closed, ConnectTimeout
from .._core.events import IDENTITY
from .._wire import tasks
from .base import BasePublisher
from .emitter import Call, complete
from .errands import Errands
from .links import State
from .outbox import STRICT, UNGATED

log = logging.getLogger("dbgstream")
T = TypeVar("T")
P = ParamSpec("P")
_INSIDE = "the publisher cannot wait inside one of its calls"


class SyncPublisher(BasePublisher):
    """`Publisher`, blocking and thread-safe. Get one from `connect_sync`.

    It is closed at exit if it is still open. In a forked child its taps do nothing.
    """

    # Each holds a thread, and asyncio's own pool may have only five.
    _MAX_PAUSED_REQUESTS = 4

    def _start(self) -> None:
        self._barriers: dict[Callable[[], object], None] = {}
        self.adapter.settle = self._pass_barriers
        self._loop = asyncio.new_event_loop()
        self._stopping = False
        self._submitting = threading.RLock()
        self._emitter.on_loop, self._emitter.blocks = self._block, True
        self._thread = threading.Thread(target=self._serve, name="dbgstream", daemon=True)
        self._thread.start()
        try:
            self._call(self._links.open(lingers=True))
        except BaseException:
            self._stop_thread()
            raise
        atexit.register(self._close_quietly)
        self._cancel_finalizer = _at_child_exit(self._close_quietly)

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(_stop_other_tasks())
        self._loop.close()

    def _stop_thread(self) -> None:
        with self._submitting:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _would_block_senders(self) -> bool:
        """A signal handler or a finalizer may run in their thread, or under a lock they need."""
        locks: list[Any] = [self._gates.lock, self._links.vitals.lock]
        for link in self._links.live:
            locks.append(link.outbox.lock)
            if link.ring:
                locks.append(link.ring.lock)
        is_locking = any(lock._is_owned() for lock in locks)
        return is_locking or threading.current_thread() is self._thread

    def _call(self, coroutine: Coroutine[Any, Any, T], errands: Errands | None = None) -> T:
        future = None
        if os.getpid() == self._options.pid and not self._would_block_senders():
            with self._submitting:
                if not self._stopping:
                    future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        if future is None:
            coroutine.close()
            self._links.check_open()
            raise Closed(_INSIDE)
        try:
            if errands:
                future.add_done_callback(lambda _: errands.wake())
                errands.serve(future.done)
            return future.result()
        except CancelledError:
            raise Closed("the publisher is closed") from None
        except ConnectTimeout as error:
            if asyncio._get_running_loop():
                error.add_note("This call blocked the event loop, and any listener on it.")
                error.add_note("In async code, use `async with Publisher(...)`.")
            raise
        finally:
            future.cancel()  # after Ctrl-C, this ends the wait or the pause

    async def _block(self, coroutine: Coroutine[Any, Any, T], errands: Errands | None = None) -> T:
        return self._call(coroutine, errands)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._finish(raises=error is None)

    def close(self) -> None:
        """Flushes for at most `close_timeout`. Raises `Undelivered` if a `publish` was lost."""
        self._finish(raises=True)

    def _close_quietly(self) -> None:
        self._finish(raises=False)

    def _finish(self, raises: bool) -> None:
        if self._links.state is not State.OPEN:
            return
        if self._would_block_senders():
            self._links.warn(f"{_INSIDE}, so it closes at exit instead")
            return
        self._pass_barriers()
        self._links.prepare_to_close()
        atexit.unregister(self._close_quietly)
        self._cancel_finalizer()
        try:
            self._call(self._links.close(raises))
        except Closed:  # another thread got there first
            pass
        finally:
            self._stop_thread()

    def add_barrier(self, wait: Callable[[], object]) -> None:
        """Has `step`, `flush` and `close` first call `wait`, for taps that run after their call."""
        self._barriers[wait] = None

    def _pass_barriers(self) -> None:
        if self._links.state is not State.OPEN:
            return
        for wait in list(self._barriers):
            try:
                wait()
            except Exception as error:
                self._links.warn(f"waiting for delayed taps failed: {error}")

    def step(self, n: int | None = None) -> None:
        """Goes to the next step, or to step `n`. Inside a request it does nothing."""
        if not self._gates.request():
            self._pass_barriers()
        self._gates.set_step(n)

    def ready(self) -> None:
        self._call(self._links.ready())

    def tap(
        self,
        name: str,
        value: T,
        slot: int = 0,
        op: str = IDENTITY,
        device: str = "",
        iteration: int | None = None,
        wall_time: float | None = None,
        step: int | None = None,
        gated: bool = True,
        urls: Sequence[str] | None = None,
    ) -> T:
        """Offers `value`, and returns it or its edit. Never raises; drops when a queue is full."""
        try:
            if name in self._quiet and gated and op is IDENTITY and not slot:
                return value
        except TypeError:  # the slow path reports a name that is no text
            pass
        plain = wall_time is None and urls is None
        flags = 0 if gated else UNGATED
        if plain and self._emitter.try_fast(name, value, slot, op, device, iteration, step, flags):
            return value
        call = Call(name, slot, op, device, iteration, wall_time, step, gated, urls)
        result: T = complete(self._emitter.tap(call, value))
        return result

    # In a `tf.function`, AutoGraph would otherwise rewrite it and all that it calls.
    tap.autograph_info__ = None  # type: ignore[attr-defined]

    def publish(
        self,
        name: str,
        value: T,
        *,
        slot: int = 0,
        op: str = IDENTITY,
        device: str = "",
        iteration: int | None = None,
        wall_time: float | None = None,
        step: int | None = None,
        gated: bool = False,
        urls: Sequence[str] | None = None,
    ) -> T:
        """Queues `value`, waiting for the connection and for room, or raises."""
        call = Call(name, slot, op, device, iteration, wall_time, step, gated, urls)
        flags = STRICT if gated else STRICT | UNGATED
        plain = wall_time is None and urls is None
        if plain and self._emitter.try_fast(name, value, slot, op, device, iteration, step, flags):
            return value
        result: T = complete(self._emitter.publish(call, value))
        return result

    def begin_run(
        self, feeds: Iterable[str] = (), fetches: Iterable[str] = (), targets: Iterable[str] = ()
    ) -> None:
        for link, seq in self._announce_run(feeds, fetches, targets).items():
            self._call(link.session.wait_for_gates(seq))

    def flush(self, timeout: float | None = None) -> None:
        self._pass_barriers()
        self._call(self._links.flush(timeout))


def _at_child_exit(function: Callable[[], None]) -> Callable[[], None]:
    """A child that multiprocessing has forked ends without `atexit`. Returns the way to cancel."""
    package = sys.modules.get("multiprocessing")
    if not (package and package.parent_process()) or package.get_start_method(True) == "spawn":
        return lambda: None
    from multiprocessing.util import Finalize

    return Finalize(None, function, exitpriority=0).cancel


async def _stop_other_tasks() -> None:
    await tasks.stop(*asyncio.all_tasks() - {asyncio.current_task()})


def _connecting(kind: Callable[P, SyncPublisher]) -> Callable[P, SyncPublisher]:
    def connect_sync(*args: P.args, **kwargs: P.kwargs) -> SyncPublisher:
        """Opens a `SyncPublisher`. Takes the arguments of `Publisher`."""
        publisher = kind(*args, **kwargs)
        publisher._start()
        return publisher

    connect_sync.__qualname__ = "connect_sync"
    connect_sync.__wrapped__ = kind  # type: ignore[attr-defined]
    return connect_sync


connect_sync = _connecting(SyncPublisher)
