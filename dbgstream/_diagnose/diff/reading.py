"""Reads the two sides in pairs, holding no more than a fixed budget of values."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from ..._core.arrays import stored_size
from ..._core.events import EVIDENCE, Note, TensorEvent
from ..._core.limits import KIB, MIB
from ..._core.source import Source
from .keys import Catalog, Key, Partners, key_of
from .result import Side

LOOKAHEAD_BYTES = 128 * MIB


class Reader:
    """The selected events of one run and rank."""

    def __init__(self, source: Source, side: Side, pattern: str, step: int | range | None) -> None:
        self._source, self.side, self.pattern = source, side, pattern
        self.is_whole = pattern == "*" and step is None
        seen: dict[Key, TensorEvent] = {}
        calls: Counter[Key] = Counter()
        self.steps: set[int] = set()
        for event in self.events(step, values=False):
            key = key_of(event)
            calls[key] += seen.setdefault(key, event).step == event.step
            self.steps.add(event.step)
        notes = source.notes("modules", run=side.run, rank=side.rank)
        modules = {path: results for note in notes for path, results in _modules(note)}
        self.catalog = Catalog(seen, source.names(run=side.run, rank=side.rank), calls, modules)

    def whole(self) -> "Reader":
        """Of every name, and of the earlier steps too."""
        return Reader(self._source, self.side, "*", range(max(self.steps) + 1))

    def events(self, step: int | range | None, values: bool) -> Iterator[TensorEvent]:
        events = self._source.events(
            self.pattern, run=self.side.run, rank=self.side.rank, step=step, values=values
        )
        # A trap's evidence repeats tensors out of order.
        return (event for event in events if event.op != EVIDENCE)

    def events_of(self, key: Key, step: int) -> Iterator[TensorEvent]:
        side = self.side
        return self._source.events(
            name=key.name, slot=key.slot, op=key.op, run=side.run, rank=side.rank, step=step
        )


def _modules(note: Note) -> Iterator[tuple[str, list[list[str]]]]:
    """Any job may send a note of this kind, so what has another form is passed over."""
    for path, calls in note.data.items():
        if isinstance(calls, list) and all(isinstance(call, list) for call in calls):
            yield path, [list(map(str, call)) for call in calls]


class _Lookahead:
    """One step of B, by key and number within the key.

    It is read once, in its own order, which is usually close to A's. What comes early is kept
    while the budget lasts, and read again otherwise.
    """

    def __init__(self, reader: Reader, step: int, uses: Counter[Key]) -> None:
        self._reader, self._step, self._uses = reader, step, uses
        self._stream = reader.events(step, values=True)
        self._passed: Counter[Key] = Counter()
        self._kept: dict[tuple[Key, int], tuple[TensorEvent, int]] = {}
        self._bytes = 0
        self._again: dict[tuple[Key, int], Iterator[TensorEvent]] = {}

    def take(self, key: Key, number: int) -> TensorEvent | None:
        """None if it has been evicted meanwhile."""
        if (key, number) in self._kept:
            event, uses = self._kept.pop((key, number))
            self._bytes -= _cost(event)
            self._keep(event, number, uses - 1)
            return event
        if number < self._passed[key]:
            return self._read_again(key, number)
        for event in self._stream:
            found = key_of(event)
            place = self._passed[found]
            self._passed[found] += 1
            wanted = (found, place) == (key, number)
            self._keep(event, place, self._uses[found] - wanted)
            if wanted:
                return event
        return None

    def _keep(self, event: TensorEvent, number: int, uses: int) -> None:
        if uses > 0 and self._bytes + _cost(event) <= LOOKAHEAD_BYTES:
            self._kept[key_of(event), number] = event, uses
            self._bytes += _cost(event)

    def _read_again(self, key: Key, number: int) -> TensorEvent | None:
        events = self._again.get((key, number)) or islice(
            self._reader.events_of(key, self._step), number, None
        )
        # Only the last query stays open, since each holds a connection.
        self._again = {(key, number + 1): events}
        return next(events, None)


def _cost(event: TensorEvent) -> int:
    return KIB + (0 if event.value is None else stored_size(event.value))


class _Cursor:
    """The events of B that go, one after the other, with those of one tensor of A."""

    def __init__(self, lookahead: _Lookahead, keys: tuple[Key, ...], counts: Counter[Key]) -> None:
        self._lookahead = lookahead
        self._places = ((key, number) for key in keys for number in range(counts[key]))
        self._waiting: tuple[tuple[Key, int], int] | None = None
        self.unused = sum(counts[key] for key in keys)

    def take(self, iteration: int | None) -> TensorEvent | None:
        """The next event, or that of `iteration` where both sides number theirs."""
        if self._waiting and iteration is not None and self._waiting[1] > iteration:
            return None
        while place := self._waiting[0] if self._waiting else next(self._places, None):
            self._waiting = None
            event = self._lookahead.take(*place)
            if event is None:
                return None
            if iteration is None or event.iteration is None or event.iteration == iteration:
                self.unused -= 1
                return event
            if event.iteration > iteration:
                self._waiting = place, event.iteration
                break
        return None


class Pairs:
    """A's events of one step, in order, each with its partner. Counts those that have none."""

    def __init__(self, a: Reader, b: Reader, partners: Partners, in_turn: set[Key]) -> None:
        self._a, self._b, self._partners = a, b, partners
        self._owners = {k: keys if k in in_turn else k for k, keys in partners.items()}
        owned = {self._owners[key]: keys for key, keys in partners.items()}
        self._uses = Counter(key for keys in owned.values() for key in keys)
        self.unmatched = 0

    def at(self, ours: int, theirs: int) -> Iterator[tuple[TensorEvent, TensorEvent]]:
        counts = Counter(key_of(event) for event in self._b.events(theirs, values=False))
        lookahead = _Lookahead(self._b, theirs, self._uses)
        cursors: dict[Key | tuple[Key, ...], _Cursor] = {}
        for key, owner in self._owners.items():
            cursors[owner] = _Cursor(lookahead, self._partners[key], counts)
        for event in self._a.events(ours, values=True):
            if cursor := cursors.get(self._owners.get(key_of(event), ())):
                if partner := cursor.take(event.iteration):
                    yield event, partner
                else:
                    self.unmatched += 1
        self.unmatched += sum(cursor.unused for cursor in cursors.values())
