"""A job that waits at a fault for someone's decision.

The hold belongs to the job, not to a connection: each listener that is there, or comes later,
is shown it. The first decision to arrive is kept, and `end` tells them all which one won.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .._core.errors import Error, NotFound, Unsupported
from .._core.events import IDENTITY, Name
from .._core.finding import Finding
from .._core.policies import Decision, Policy, TrapRequest
from .._core.rules import VALUES
from .._wire.native.entries import Entry
from .errands import Errands
from .sample import Sample

Lookup = Callable[[str], object | None]


class Hold:
    """Get one from `Adapter.hold`. Only `wait` and `end` are for the adapter."""

    def __init__(
        self, finding: Finding, seconds: float, lookup: Lookup, on_end: Callable[["Hold"], None]
    ) -> None:
        self.finding = finding
        self.ended = False
        self.outcome: Decision | None = None
        self._deadline = time.monotonic() + seconds
        self._lookup, self._on_end = lookup, on_end
        self._errands = Errands()
        self._chosen: Decision | None = None

    def wait(self, timeout: float) -> Decision | None:
        """Serves requests for tensors until someone has chosen, or for `timeout` seconds."""
        self._errands.serve(lambda: self._chosen, timeout)
        return self._chosen

    def end(self, decision: Decision | None) -> None:
        """Says how the job goes on, and waits at most 1 s for the listeners to have heard."""
        if not self.ended:
            self.outcome, self.ended = decision, True
            self._on_end(self)

    # The rest runs on the senders' loop.

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def choose(self, decision: Decision) -> None:
        self._chosen = self._chosen or decision
        self._errands.wake()

    async def read_tensor(self, name: str) -> Entry:
        """A copy, made in the job's thread during its next `wait`. Raises if there is none."""
        return await self._errands.run(lambda: self._copy_tensor(name))

    def _copy_tensor(self, name: str) -> Entry:
        try:
            value = self._lookup(name)
            if value is None:
                raise NotFound(f"the job has no tensor {name!r}")
            sample = Sample(value, strict=False)
            header, _ = sample.describe(Name(name, 0, IDENTITY), "", VALUES)
            return Entry(header, 0, self.finding.step, -1, time.time(), sample.snapshot(header))
        except Error:
            raise
        except Exception as error:  # the job's own types are at work here
            raise Unsupported(f"the job could not read {name!r}: {error!r}") from None


@dataclass
class TrapState:
    """What an adapter has told the publisher of its trap, for every session to read."""

    on_trap_request: Callable[[TrapRequest], str | None] | None = None
    on_skip_request: Callable[[], str | None] | None = None
    policy: Policy | None = None  # None while the trap is off
    skipped: int = 0
    holds: list[Hold] = field(default_factory=list)


def refusal_of(handler: Callable[[], str | None]) -> str | None:
    """Calls an adapter's handler. One that fails has refused."""
    try:
        return handler()
    except Exception as error:
        return f"it failed: {error!r}"
