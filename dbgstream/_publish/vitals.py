"""Vitals in the job: samples are noted cheaply, and sent twice a second as one note.

- The job's thread only appends to a queue. The senders' loop turns that into points.
- Points wait in a `Backlog` and not in the outbox, until a listener that takes them is ready.
- A backlog of everything is kept too, for a listener that comes back without its recording.
"""

import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping
from numbers import Real

import numpy as np

from .._core import frameworks, limits, points
from .._core.dtypes import Array
from .._core.errors import Error, InvalidArgument
from .._core.events import check_index, check_text
from .._core.notes import NoteKind
from .._core.vitals import split_series
from .._wire.native.entries import NOTE, Header, pack_note
from .outbox import Outbox
from .session import Session

SEND_SECONDS = 0.5
_HEADER = Header(NoteKind.VITALS, form=NOTE)
_MOST_UNCOLLECTED = 1 << 15
_MOST_PARTS = 256
_REFUSED = -1


class Backlog:
    """Points, thinned to stay within `limits.VITALS_BACKLOG`."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self.count = 0

    def add(self, new: Array, is_layer: list[bool]) -> None:
        self._parts.append(new)
        self.count += len(new)
        if self.count > limits.VITALS_BACKLOG:
            # Equal shares for the two kinds, or a thousand layers would crowd out the loss.
            kinds = np.array(is_layer, np.intp)
            shares = limits.VITALS_BACKLOG // 4 // np.bincount(kinds)[kinds]
            self._parts = [points.thin_to(points.in_order(self.all()), shares)]
            self.count = len(self._parts[0])
        elif len(self._parts) > _MOST_PARTS:
            self._parts = [self.all()]

    def all(self) -> Array:
        return points.join(self._parts)


class VitalsLog:
    """Any thread may add. Nothing here raises or waits for a listener."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self.history = Backlog()
        self.feeds: list[VitalsFeed] = []
        self.lock = threading.RLock()
        self._warn = warn
        self._samples: deque[tuple[int, float, tuple[str, ...], array[float], bool]] = deque()
        self._uncollected = 0
        self._names: list[str] = []
        self._is_layer: list[bool] = []
        self._counts = np.zeros(0, np.int64)
        # Series ids by name: the adapters', then those of `scalar`.
        self._ids: tuple[dict[str, int], dict[str, int]] = {}, {}

    def add(self, step: int, values: Mapping[str, float], is_users: bool = False) -> None:
        try:
            if type(step) is not int or not 0 <= step < 1 << 62:
                step = check_index("step", step, 0, 62)
            sample = step, time.time(), tuple(values), array("d", values.values()), is_users
        except Exception as error:
            self._warn(f"dropped a sample of vitals: {error}")
            return
        self._samples.append(sample)
        self._uncollected += len(values)
        # The senders' loop may be blocked, or the job may do little else.
        is_behind = self._uncollected > _MOST_UNCOLLECTED
        # A signal handler can get here in the middle of its own thread's collecting.
        if is_behind and not self.lock._is_owned():  # type: ignore[attr-defined]
            self.collect()

    def add_scalar(self, name: str, value: object, step: int) -> None:
        try:
            sample = {name: _number(value)}
        except Exception as error:
            self._warn(f"dropped the scalar {name!r:.200}: {error}")
        else:
            self.add(step, sample, is_users=True)

    def collect(self) -> None:
        """Moves the samples to the backlogs."""
        with self.lock:
            self._collect()

    def _collect(self) -> None:
        self._uncollected = 0
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        if not samples:
            return
        steps, times, names, values, owners = zip(*samples, strict=True)
        ids = {key: self._ids_of(*key) for key in dict.fromkeys(zip(names, owners, strict=True))}
        series = np.concatenate([ids[key] for key in zip(names, owners, strict=True)])
        sizes = list(map(len, names))
        new = np.empty(len(series), points.POINT)
        new["series"], new["value"] = series, np.frombuffer(b"".join(values))
        new["step"], new["wall_time"] = np.repeat(steps, sizes), np.repeat(times, sizes)
        order = np.argsort(series, kind="stable")[np.count_nonzero(series == _REFUSED) :]
        new, series = new.take(order), series[order]
        counts = np.bincount(series, minlength=len(self._names))
        earlier = np.pad(self._counts, (0, len(counts) - len(self._counts)))
        new["index"] = np.arange(len(new)) + (earlier - np.cumsum(counts) + counts)[series]
        self._counts = earlier + counts
        self.history.add(new, self._is_layer)
        for feed in self.feeds:
            feed.unsent.add(new, self._is_layer)

    def _ids_of(self, names: tuple[str, ...], is_users: bool) -> Array:
        known = self._ids[is_users]
        ids = [known[name] if name in known else self._register(name, is_users) for name in names]
        return np.array(ids, np.int64)

    def _register(self, name: str, is_users: bool) -> int:
        known = self._ids[is_users]
        try:
            check_text("its name", name)
            if not name or len(name.encode()) > limits.VITAL_NAME_BYTES:
                raise InvalidArgument(f"its name must have 1 to {limits.VITAL_NAME_BYTES} bytes")
        except Error as error:
            self._warn(f"dropped the vital {name!r:.200}: {error}")
            return _REFUSED
        most = limits.SCALARS if is_users else limits.VITALS - limits.SCALARS
        if len(known) >= most:
            self._warn(f"{'scalars' if is_users else 'vitals'} past {most} names are dropped")
            return _REFUSED
        known[name] = len(self._names)
        # Two sources never share a series: the later one gets a name that says whose it is.
        if name in self._ids[not is_users]:
            taken, name = name, f"{'scalar' if is_users else 'auto'}/{name}"
            self._warn(f"the job has two vitals called {taken!r}, so one is recorded as {name!r}")
        self._names.append(name)
        self._is_layer.append(not is_users and split_series(name)[0] is not None)
        return len(self._names) - 1

    def pack(self, backlog: Backlog, **flags: bool) -> bytes:
        """A note that names only the series that it holds."""
        held = backlog.all()
        used, held["series"] = np.unique(held["series"], return_inverse=True)
        names = [self._names[series] for series in used.tolist()]
        return pack_note({"names": names, **flags}, held.tobytes())


class VitalsFeed:
    """What one URL has yet to get. Only the senders' loop calls this."""

    def __init__(self, log: VitalsLog, outbox: Outbox) -> None:
        self.unsent = Backlog()
        self._log, self._outbox = log, outbox
        self._seqs: list[int] = []  # of the notes that may not be acknowledged yet
        self._told: Session | None = None
        log.feeds.append(self)

    def is_all_that_waits(self) -> bool:
        """Whether the outbox holds nothing else. Vitals alone keep nobody waiting."""
        outbox = self._outbox
        return 0 < outbox.seq - outbox.acknowledged == len(self._unacknowledged())

    def _unacknowledged(self) -> list[int]:
        self._seqs = [seq for seq in self._seqs if seq > self._outbox.acknowledged]
        return self._seqs

    def send(self, session: Session, step: int, at_once: bool = False) -> None:
        """Unless it is needed `at_once`, one note at a time: other notes need the room too."""
        log = self._log
        log.collect()
        if not session.takes_vitals or (self._unacknowledged() and not at_once):
            return
        with log.lock:
            if self._told not in (None, session):
                if self._put(step, log.pack(log.history, start=True, again=True)):
                    self._told = session
                if not at_once:
                    return
            if self.unsent.count and self._put(step, log.pack(self.unsent, start=not self._told)):
                self.unsent, self._told = Backlog(), self._told or session

    def _put(self, step: int, note: bytes) -> bool:
        seq = self._outbox.put_note(_HEADER, step, note)
        self._seqs.append(seq)
        return seq > 0


def _number(value: object) -> float:
    if isinstance(value, Real):
        return float(value)
    shape = frameworks.describe(value)[1]
    if shape is not None and any(size != 1 for size in shape):  # before anything large is copied
        raise InvalidArgument(f"it must be one number, and has the shape {list(shape)}")
    dtype, held = frameworks.to_array(value)
    if held.size != 1 or dtype == "string" or "complex" in dtype:
        raise InvalidArgument(f"it must be one real number, not {dtype}{list(held.shape)}")
    return float(held.item())
