"""One URL: its queue, its current session, and waits that end when it stays unreachable.

The link outlives its connections, and so does its queue. Only `wake`, `on_loop` and `outbox` are
for other threads than the senders'.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLCertVerificationError

from .._core.errors import Closed, ConnectTimeout, Error, Unauthorized, Unavailable, Unsupported
from .._wire.addresses import Address
from .._wire.native.entries import Header
from .._wire.native.ring import Ring
from .._wire.tasks import Signal
from .gates import GateTable
from .hold import Hold, TrapState
from .options import Options
from .outbox import Outbox
from .session import Session
from .vitals import VitalsFeed, VitalsLog
from .warner import Warner

log = logging.getLogger("dbgstream")
_OFFLINE = Session()
_HURRY_SECONDS = 0.05


# Notes that each new connection is sent: their data, by header and by what they are about.
RetainedNotes = dict[tuple[Header, str], bytes]


class Link:
    def __init__(
        self,
        address: Address,
        position: int,
        options: Options,
        gates: GateTable,
        retained: RetainedNotes,
        trap: TrapState,
        vitals: VitalsLog,
        warn: Warner,
    ) -> None:
        self.address, self.position, self.options = address, position, options
        self.gates, self._retained, self.trap, self.warn = gates, retained, trap, warn
        # Each URL numbers its own entries, and two may lead to one listener, which drops repeats.
        self.publisher = f"{options.publisher}-{position}" if position else options.publisher
        self.outbox = Outbox(options.max_bytes, self.wake)
        self.vitals = VitalsFeed(vitals, self.outbox)
        self.session = _OFFLINE
        self.ring: Ring | None = None
        self.failure: Error | None = None
        self.tried = self.closing = self.ended = False
        self.last_finding = 0  # its seq
        self._has_connected = False
        # The sender waits on `work`, and everyone else on `changed`.
        self.work, self.changed = Signal(), Signal()
        self.news = Signal()  # for changes of `trap`, apart from the stream of acknowledgements
        self.shown_holds: set[Hold] = set()  # those whose end the listener has yet to hear of
        self.hurry_until = 0.0
        self._stuck_since: float | None = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = 0

    def bind(self) -> None:
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()

    @property
    def connected(self) -> bool:
        return self.session is not _OFFLINE

    def on_loop(self, function: Callable[[], None]) -> None:
        """From any thread."""
        if threading.get_ident() == self._loop_thread:
            function()
        elif self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(function)

    def wake(self) -> None:
        self.on_loop(self.work.notify)

    def hurry(self) -> None:
        """Someone is waiting: for a moment, the sender does not wait for batches to fill."""
        self.hurry_until = time.monotonic() + _HURRY_SECONDS
        self.work.notify()

    def connect(self, session: Session) -> None:
        with self.gates.lock:
            self.session, self.tried, self._has_connected = session, True, True
            self.gates.set_source(self.position, session)
            if self.outbox.acknowledged == self.outbox.seq:
                self._stuck_since = self.failure = None
            for (header, _), data in self._retained.items():
                self.outbox.put_note(header, self.gates.step, data)
        log.debug("dbgstream: connected to %s", self.address.url)
        self.changed.notify()

    def disconnect(self) -> None:
        if self.connected:
            self.session = _OFFLINE
            self.gates.set_source(self.position, _OFFLINE)
            self.changed.notify()

    def fail(self, error: Error) -> None:
        # An absent listener is usual, but a certificate that fails will not mend itself.
        is_untrusted = isinstance(error.__cause__, SSLCertVerificationError)
        if isinstance(error, Unavailable) and not is_untrusted:
            log.debug("dbgstream: %s: %s", self.address.url, error)
        else:
            self.warn(f"{self.address.url}: {error}")
        self.failure, self.tried = error, True
        if self._stuck_since is None:
            self._stuck_since = time.monotonic()
        self.changed.notify()

    def acknowledge(self, seq: int) -> None:
        self.outbox.acknowledge(seq)
        if seq or self.outbox.acknowledged == self.outbox.seq:  # names alone are no progress
            self._stuck_since = self.failure = None
        self.changed.notify()

    def end(self) -> None:
        self.ended = True
        self.disconnect()
        self.changed.notify()

    async def wait(self, condition: Callable[[], bool]) -> None:
        """For as long as the listener is there, and for `connect_timeout` while it is not."""
        start = time.monotonic()
        while not condition():
            if self.ended:
                raise Closed("the publisher is closed")
            if isinstance(self.failure, Unauthorized | Unsupported) and not self.connected:
                raise type(self.failure)(f"{self.address.url}: {self.failure}")
            left = None
            if self._stuck_since is not None:
                left = max(start, self._stuck_since) + self.options.connect_timeout
                left -= time.monotonic()
                if left <= 0:
                    raise self._timed_out() from self.failure
            await self.changed.wait(left)

    def _timed_out(self) -> Error:
        seconds = f"{self.options.connect_timeout:g} s"
        if self.failure and not isinstance(self.failure, Unavailable):
            return Unavailable(f"{self.address.url} took nothing for {seconds}: {self.failure}")
        return ConnectTimeout(
            f"Failed to connect to gRPC channel at {self.address.target} "
            f"within a timeout of {seconds}"
        )

    async def first_attempt(self) -> None:
        await self.changed.until(lambda: self.tried)

    async def ready(self) -> None:
        await self.wait(lambda: self.connected)

    async def wait_for_room(self) -> None:
        self.hurry()
        await self.wait(self.outbox.has_room)

    async def say_goodbye(self) -> None:
        self.closing = True
        await self.session.say_goodbye()

    def _can_go_unsent(self) -> bool:
        """At the close, no note waits for a listener, but a finding for one that was there."""
        if self.vitals.is_all_that_waits():
            return True
        owes_finding = self._has_connected and self.last_finding > self.outbox.acknowledged
        return self.closing and self.tried and not (self.outbox.queued_tensors or owes_finding)

    async def flush(self, while_connected: bool = False) -> None:
        self.outbox.mark_gap()
        self.vitals.send(self.session, self.gates.step, at_once=True)
        session, target = self.session, self.outbox.seq
        is_done = session.start_flush()
        self.hurry()

        def is_flushed() -> bool:
            nonlocal session, is_done
            if session is not self.session and self.outbox.acknowledged < target:
                session, is_done = self.session, self.session.start_flush()
            if not (self.connected or self.ended) and self._can_go_unsent():
                return True
            settled = session is not self.session or is_done()
            return settled and self.outbox.acknowledged >= target and not self.ended

        await self.wait(lambda: is_flushed() or (while_connected and not self.connected))
        if while_connected and self.outbox.acknowledged < target:
            raise Unavailable(f"{self.address.url} has left")
