"""Snapshots of a live listener, as `status()` returns them."""

from dataclasses import dataclass
from typing import Literal

from .rules import ActiveRule

TrapOutcome = Literal["applied", "refused", "no model", "too old", "unanswered"]


@dataclass(frozen=True, slots=True)
class JobStatus:
    """One publisher. `rate` is tensors a second; `notices` say why watches cannot fire.

    It is `lost` if it left without a goodbye. `trap` is the policy of its trap, if that is on,
    and `skipped` counts the updates that the trap has dropped.
    """

    publisher: str
    run: str
    rank: int
    host: str
    pid: int
    protocol: str
    connected: bool
    step: int
    received: int
    dropped: int
    rate: float
    notices: tuple[str, ...]
    launch: str = ""
    lost: bool = False
    trap: str | None = None
    skipped: int = 0


@dataclass(frozen=True, slots=True)
class PauseStatus:
    """A job held at a tensor since the wall time `since`."""

    id: int
    publisher: str
    run: str
    rank: int
    step: int
    name: str
    slot: int
    op: str
    since: float
    request: str | None = None


@dataclass(frozen=True, slots=True)
class FaultStatus:
    """The ranks of a job that the trap has held at one step, since the wall time `since`."""

    id: str
    run: str
    step: int
    ranks: tuple[int, ...]
    publishers: tuple[str, ...]
    summary: str
    since: float
    seconds_left: float
    launch: str


@dataclass(frozen=True, slots=True)
class TrapAnswer:
    """What one job made of `set_trap`. `reason` is that of a refusal, and `trap` its policy now."""

    publisher: str
    run: str
    rank: int
    outcome: TrapOutcome
    reason: str
    trap: str | None


@dataclass(frozen=True, slots=True)
class Status:
    """`record` is the recording's directory, and `record_error` why it cannot be written.

    `directory` is where a single listener keeps what arrives, be it a recording or a history.
    """

    urls: tuple[str, ...]
    jobs: tuple[JobStatus, ...]
    rules: tuple[ActiveRule, ...]
    pauses: tuple[PauseStatus, ...]
    record: str | None
    record_error: str | None
    faults: tuple[FaultStatus, ...] = ()
    directory: str | None = None
