"""What travels from a job to a listener: tensors, the names it offers, and notes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from . import limits
from .arrays import Shape
from .dtypes import Array
from .errors import InvalidArgument, LimitExceeded
from .stats import Stats, summarize

IDENTITY = "DebugIdentity"
# The op of tensors that a NaN trap saves. A recording evicts them last.
EVIDENCE = "DebugEvidence"

# Reasons in `TensorEvent.missing`. Some continue with ": " and a detail.
STATS_ONLY = "stats only"
UNINITIALIZED = "uninitialized"
OPAQUE = "opaque"
UNSUPPORTED = "unsupported"
# Ends the reason why a sparse or nested tensor has no value.
NOT_DENSE = "is not made dense"
EVICTED = "evicted"
DAMAGED = "damaged"
NOT_LOADED = "not loaded"


class TensorEvent:
    """One tensor at one moment. Subscribers share it, so `value` is read-only.

    `value` is None when `missing` says why. `stats` is worked out on first use, and is
    None only when there never was a value. `iteration` is None outside loops, and `request`
    outside requests.
    """

    # Not a frozen dataclass: building one would cost as much as the rest of decoding.
    __slots__ = (
        *("name", "slot", "op", "device", "dtype", "shape", "missing", "run", "rank"),
        *("publisher", "step", "iteration", "seq", "wall_time", "value", "_stats", "request"),
    )

    def __init__(
        self,
        name: str,
        slot: int = 0,
        op: str = IDENTITY,
        device: str = "",
        dtype: str = "",
        shape: Shape = (),
        missing: str | None = None,
        run: str = "",
        rank: int = 0,
        publisher: str = "",
        step: int = 0,
        iteration: int | None = None,
        seq: int = 0,
        wall_time: float = 0.0,
        value: Array | None = None,
        stats: Stats | None = None,
        request: str | None = None,
    ) -> None:
        self.name = name
        self.slot = slot
        self.op = op
        self.device = device
        self.dtype = dtype
        self.shape = shape
        self.missing = missing
        self.run = run
        self.rank = rank
        self.publisher = publisher
        self.step = step
        self.iteration = iteration
        self.seq = seq
        self.wall_time = wall_time
        self.value = value
        self._stats = stats
        self.request = request

    @property
    def key(self) -> str:
        return f"{self.name}:{self.slot}:{self.op}"

    @property
    def stats(self) -> Stats | None:
        if self._stats is None and self.value is not None:
            self._stats = summarize(self.value)
        return self._stats

    def __repr__(self) -> str:
        missing = f", {self.missing}" if self.missing else ""
        when = f"step {self.step}" + (f", request {self.request!r}" if self.request else "")
        return f"<TensorEvent {self.key!r} {self.dtype}{list(self.shape)} {when}{missing}>"


@dataclass(frozen=True, slots=True)
class Name:
    """A tensor that a job offers, whether or not its gate was ever open.

    `kind` is what computes it (an op type, a module class). `inputs` are the names that it
    is computed from, as `name`, `name:slot`, or `^name` for a control input. `dtype` is ""
    and `shape` None until known. The listener fills in `run` and `rank`. `unavailable` says why
    the tensor cannot come, such as "the parameter is frozen".
    """

    name: str
    slot: int = 0
    op: str = IDENTITY
    device: str = ""
    dtype: str = ""
    shape: Shape | None = None
    kind: str = ""
    inputs: tuple[str, ...] = ()
    run: str = ""
    rank: int = 0
    unavailable: str = ""


@dataclass(frozen=True, slots=True)
class Note:
    """Something a job or a listener reports beside tensors. docs/protocols.md lists the kinds.

    `data` is JSON, in which floats may be NaN or infinite.
    """

    kind: str
    data: Mapping[str, Any] = field(default_factory=dict)
    blob: bytes = field(default=b"", repr=False)
    run: str = ""
    rank: int = 0
    publisher: str = ""
    step: int = 0
    seq: int = 0
    wall_time: float = 0.0
    request: str | None = None


@dataclass(frozen=True, slots=True)
class RunInfo:
    """What a recording holds of one launch of a run. Steps are None while it has no events.

    `run` is the bare name for the newest launch of that name, and else the `full_name`.
    """

    run: str
    ranks: tuple[int, ...]
    first_step: int | None
    last_step: int | None
    events: int
    dropped: int
    evicted_values: int
    evicted_events: int
    started: float
    launch: str = ""
    first_vitals_step: int | None = None
    last_vitals_step: int | None = None

    @property
    def full_name(self) -> str:
        """Means this launch in `run=`, whatever is launched later."""
        return full_name(self.run.removesuffix(full_name("", self.launch)), self.launch)


@dataclass(frozen=True, slots=True)
class RequestInfo:
    """What a recording holds of one request. `wall_time` is that of its first event.

    `nonfinite` counts its events that have a NaN or an infinity.
    """

    request: str
    run: str
    rank: int
    step: int
    wall_time: float
    events: int
    nonfinite: int


def full_name(run: str, launch: str) -> str:
    return f"{run}@{launch or 'none'}"


Item = TensorEvent | Note | Name


def check_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise InvalidArgument(f"{what} must be text, not {type(text).__name__}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} {text[:80]!r} is not valid Unicode") from None
    if size > limits.NAME_BYTES:
        raise LimitExceeded(f"{what} of {size} bytes is past the name limit {limits.NAME_BYTES}")


def check_index(what: str, number: Any, lowest: int = 0, bits: int = 31) -> int:
    if not hasattr(number, "__index__") or not lowest <= number < 1 << bits:
        raise InvalidArgument(
            f"{what} must be a whole number from {lowest} to {(1 << bits) - 1}, not {number!r}"
        )
    return int(number)


def check_seconds(what: str, seconds: object) -> None:
    if not isinstance(seconds, Real) or not float(seconds) >= 0:
        raise InvalidArgument(f"{what} must be a number of seconds, 0 or more, not {seconds!r}")


def check_choice(what: str, choice: object, choices: tuple[str, ...]) -> None:
    if choice not in choices:
        raise InvalidArgument(f"unknown {what} {choice!r}: use {' or '.join(choices)}")
