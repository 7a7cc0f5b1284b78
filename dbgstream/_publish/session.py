"""What a publisher needs from a connection, in whichever protocol."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .._core.dtypes import Array
from .._wire.native.entries import Entry
from .._wire.native.ring import Ring
from .gates import GateSource

HANDSHAKE_SECONDS = 10.0


class Breakpoint(NamedTuple):
    """A tensor at which the job waits. The entry's seq is 0 if it was dropped."""

    entry: Entry
    rules: list[int]  # those that fired
    read_only: str  # why an edit could not take effect
    apply_edit: Callable[[Array], Awaitable[str | None]]  # returns why it could not
    skip_update: Callable[[], Awaitable[str | None]] | None  # likewise; None if it never can


class Session(GateSource):
    """One connection's life. Each transport has a subclass, and this base is no connection."""

    # Whether each run's metadata is wanted, or only a change in it.
    wants_every_run = False
    # Whether it can be flushed in the middle of a step. Over tfdbg that would begin another run.
    flushes_midway = False
    takes_vitals = False
    ring: Ring | None = None

    def check(self, entry: Entry) -> None:
        """Raises if the protocol cannot carry the entry."""

    def start_flush(self) -> Callable[[], bool]:
        """Returns a test for whether the session has done its own part of a flush."""
        return lambda: True

    async def wait_for_gates(self, seq: int) -> None:
        """Waits for the answer to the run's metadata, where gates come in such answers."""

    async def pause(self, at: Breakpoint) -> None:
        """Waits at a breakpoint."""

    async def say_goodbye(self) -> None:
        """Waits until the listener knows that the job is closing, where it can be told."""
