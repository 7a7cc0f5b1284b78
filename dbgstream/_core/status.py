"""Snapshots of a live listener, as `status()` returns them."""

from dataclasses import dataclass

from .rules import ActiveRule


@dataclass(frozen=True, slots=True)
class JobStatus:
    """One publisher. `rate` is tensors a second; `notices` say why watches cannot fire."""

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


@dataclass(frozen=True, slots=True)
class Status:
    """`record` is the recording's directory, and `record_error` why it cannot be written."""

    urls: tuple[str, ...]
    jobs: tuple[JobStatus, ...]
    rules: tuple[ActiveRule, ...]
    pauses: tuple[PauseStatus, ...]
    record: str | None
    record_error: str | None
