"""One URL's queue. Entries stay in it, and count against its size, until they are acknowledged.

Any thread may add. Every tensor offered ends up counted exactly once, as sent or as dropped.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .._core import limits
from .._core.arrays import Bytes
from .._core.errors import Closed
from .._core.notes import NoteKind
from .._wire.native.batch import ENTRIES, PAYLOAD_BYTES
from .._wire.native.entries import NOTE, Entry, Header, RawEntry, pack_note
from .._wire.native.ring import RingSpan

STRICT, UNGATED = 1, 2
# What an entry's Python objects take, so that empty tensors fill the queue too.
OVERHEAD = 240
# An entry that claims its room has a header of its own too.
_CLAIM_OVERHEAD = OVERHEAD + 300
_TEXT_OVERHEAD = 56
# Notes have room of their own: a report must not be lost behind the tensors it is about.
_NOTE_ROOM = 8 * limits.MIB
_GAP = Header(NoteKind.GAP, form=NOTE)


@dataclass(frozen=True, slots=True)
class Counters:
    """Tensors acknowledged, tensors lost, and the bytes still waiting."""

    sent: int = 0
    dropped: int = 0
    queued_bytes: int = 0


class Parcel:
    """Entries that travel as one batch."""

    def __init__(self) -> None:
        self.entries: list[RawEntry] = []
        self.flags: dict[int, int] = {}  # by seq, where there are any
        self.lost: set[int] = set()
        self.spans: dict[int, RingSpan] = {}
        self.count = self.cost = self.weight = self.notes = self.note_cost = 0

    @property
    def last(self) -> Entry:
        return Entry._make(self.entries[-1])


class Outbox:
    def __init__(self, max_bytes: int, wake: Callable[[], None]) -> None:
        self.max_bytes = max_bytes
        self.wake = wake
        self.queued_bytes = self.seq = self.acknowledged = 0
        self.sent = self.dropped = self.lost_strict = 0
        # Reentrant: a signal handler or a finalizer may tap in the middle of a tap.
        self.lock = threading.RLock()
        self._open = Parcel()
        self._sealed: deque[Parcel] = deque()
        self._in_flight: deque[Parcel] = deque()
        self._claims: dict[object, int] = {}
        self._note_bytes = self._gap = self._gap_step = 0
        self._notes_put = self._tensors_retired = 0
        self._wake_at = math.inf
        self._abandoned = False

    @property
    def queued_tensors(self) -> int:
        with self.lock:
            return self.seq - self._notes_put - self._tensors_retired

    def has_room(self) -> bool:
        return self.queued_bytes < self.max_bytes

    def reserve(self, claim: object, size: int) -> bool:
        """Claims room before a tensor is copied, so that threads cannot overshoot together."""
        with self.lock:
            if self.queued_bytes >= self.max_bytes:
                return False
            self._claims[claim] = size + _CLAIM_OVERHEAD
            self.queued_bytes += size + _CLAIM_OVERHEAD
            return True

    def unreserve(self, claim: object) -> None:
        """Does nothing if `put` has used the claim, or if it was never made."""
        with self.lock:
            self.queued_bytes -= self._claims.pop(claim, 0)

    def put(
        self,
        header: Header,
        step: int,
        iteration: int,
        wall_time: float,
        data: Bytes | RingSpan,
        flags: int,
        request: str | None = None,
        claim: object = None,
    ) -> int:
        """The entry's seq, or 0 if there is no room."""
        weight = size = len(data)
        reserved, is_note = claim is not None, header.form == NOTE
        cost = size + (_CLAIM_OVERHEAD if reserved else OVERHEAD)
        if request:
            cost += len(request) + _TEXT_OVERHEAD
        if reserved and type(data) is RingSpan:
            weight = size // 4  # it stays out of the message, but the listener copies it
        with self.lock:
            if reserved and self._abandoned:
                raise Closed("the publisher is closed")
            if not (reserved or is_note) and self.queued_bytes >= self.max_bytes:
                return 0
            while True:  # Ctrl-C at a loop's condition could skip the lock's release
                parcel = self._open
                if not parcel.count or (
                    parcel.weight + weight <= PAYLOAD_BYTES and parcel.count != ENTRIES
                ):
                    break
                self._seal(parcel)
            # No call until the append: signal handlers, which may tap or raise, run at calls.
            self.seq = seq = self.seq + 1
            parcel.count += 1
            parcel.cost += cost
            parcel.weight += weight
            if reserved:
                self.queued_bytes += cost - self._claims[claim]
                del self._claims[claim]
            else:
                self.queued_bytes += cost
            if weight < size:
                parcel.spans[seq] = data  # type: ignore[assignment]
            if flags:
                parcel.flags[seq] = flags
            if is_note:
                parcel.notes += 1
                self._notes_put += 1
                parcel.note_cost += cost
                self._note_bytes += cost
            parcel.entries.append((header, seq, step, iteration, wall_time, data, request))
            if parcel.cost < self._wake_at and not (self._sealed and self._wake_at < math.inf):
                return seq
            self._wake_at = math.inf
        self.wake()
        return seq

    def _seal(self, parcel: Parcel) -> None:
        fresh = Parcel()
        if parcel is self._open:
            self._open = fresh
            self._sealed.append(parcel)

    def put_note(self, header: Header, step: int, data: bytes, request: str | None = None) -> int:
        with self.lock:
            if self._abandoned or (self._note_bytes >= _NOTE_ROOM and header is not _GAP):
                return 0
            return self.put(header, step, -1, time.time(), data, 0, request)

    def drop(self, step: int) -> None:
        with self.lock:
            self.dropped += 1
            self._gap += 1
            self._gap_step = step
            if self.acknowledged == self.seq:  # otherwise the next acknowledgement does it
                self.mark_gap()

    def mark_gap(self) -> None:
        """Tells the listener of the drops since the last time, at their place in the stream."""
        with self.lock:
            if self._gap:
                count, self._gap = self._gap, 0
                self.put_note(_GAP, self._gap_step, pack_note({"dropped": count}))

    # The rest is for the one sender.

    def take(self) -> Parcel | None:
        """The next parcel to send. After None, the next entry calls `wake`."""
        with self.lock:
            if self._sealed:
                parcel = self._sealed.popleft()
            elif self._open.entries:
                parcel, self._open = self._open, Parcel()
            else:
                self._wake_at = 0
                return None
            self._in_flight.append(parcel)
            return parcel

    def holds(self, size: int) -> bool:
        """Whether that many bytes are unsent. After False, reaching it calls `wake`."""
        with self.lock:
            self._wake_at = size
            return bool(self._sealed) or self._open.cost >= size

    def rewind(self) -> None:
        """Makes everything that is unacknowledged unsent again."""
        with self.lock:
            self._sealed.extendleft(reversed(self._in_flight))
            self._in_flight.clear()

    def write_off(self, first: int, last: int) -> None:
        """Marks the tensors with these seqs to be counted as dropped, not as sent."""
        with self.lock:
            for parcel in self._in_flight:
                start = Entry._make(parcel.entries[0]).seq
                chosen = parcel.entries[max(first - start, 0) : max(last - start + 1, 0)]
                parcel.lost.update(seq for header, seq, *_ in chosen if header.form != NOTE)

    def write_off_oldest(self) -> None:
        with self.lock:
            if self._in_flight:
                parcel = self._in_flight[0]
                self.write_off(self.acknowledged + 1, parcel.last.seq)
                self._gap += len(parcel.lost)
                self._gap_step = parcel.last.step
                self.acknowledge(parcel.last.seq)

    def acknowledge(self, seq: int) -> None:
        with self.lock:
            self.acknowledged = max(self.acknowledged, seq)
            self._retire(seq)
            self.mark_gap()

    def _retire(self, seq: int) -> None:
        while self._in_flight and self._in_flight[0].last.seq <= seq:
            parcel = self._in_flight.popleft()
            self.sent += len(parcel.entries) - parcel.notes - len(parcel.lost)
            self.dropped += len(parcel.lost)
            self._tensors_retired += len(parcel.entries) - parcel.notes
            self.lost_strict += sum(parcel.flags.get(n, 0) & STRICT for n in parcel.lost)
            self.queued_bytes -= parcel.cost
            self._note_bytes -= parcel.note_cost
            # After giving up, the listener may yet read the ring, so nothing is reused.
            for span in () if self._abandoned else parcel.spans.values():
                span.ring.release(span)

    def abandon(self) -> int:
        """Counts all that is unacknowledged as dropped, and returns how many tensors that is."""
        with self.lock:
            self._abandoned, before = True, self.dropped
            self._take_all()
            self.write_off(self.acknowledged + 1, self.seq)
            self.max_bytes = 0
            self.acknowledge(self.seq)
            return self.dropped - before

    def _take_all(self) -> None:
        # Apart from the `with`: some Pythons skip its exit when Ctrl-C lands on a loop inside it.
        while self.take():
            pass
