"""Reads the two sides in pairs, holding no more than a fixed budget of values.

A is read once, in order. Each event of B goes with at most one event of each tensor of A, and
those of one key are used in their order, so a gap on one side never shifts a numbered iteration.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from ..._core.arrays import stored_size
from ..._core.events import EVIDENCE, Note, RunInfo, TensorEvent
from ..._core.limits import KIB, MIB
from ..._core.notes import NoteKind
from ..._core.refs import TensorRef
from ..._core.selection import Selection
from ..._core.source import Source
from .keys import Catalog, Pairing
from .result import Side

LOOKAHEAD_BYTES = 128 * MIB


class Reader:
    """The selected events of one run and rank. With a `request`, `step` is that request's."""

    def __init__(
        self,
        source: Source,
        run: RunInfo,
        rank: int,
        pattern: str,
        step: int | range | None,
        request: str | None = None,
    ) -> None:
        self._source, self._run, self.pattern = source, run, pattern
        self.side = Side(run.run, rank, request)
        # By its full name, which a new launch of the run does not take over.
        self._job = Selection(run=run.full_name, rank=rank, request=request)
        self.chosen_steps = step
        self.is_whole = pattern == "*" and (step is None or request is not None)
        seen: dict[TensorRef, TensorEvent] = {}
        calls: Counter[TensorRef] = Counter()
        self.steps: set[int] = set()
        for event in self.events(step, values=False):
            key = TensorRef.of(event)
            calls[key] += seen.setdefault(key, event).step == event.step
            self.steps.add(event.step)
        notes = source.notes(NoteKind.MODULES, run=run.full_name, rank=rank)
        modules = {path: results for note in notes for path, results in _modules(note)}
        self.catalog = Catalog(seen, source.names(run=run.full_name, rank=rank), calls, modules)

    def whole(self) -> "Reader":
        """Of every name, and of the earlier steps too."""
        side = self.side
        steps = self.chosen_steps if side.request else range(max(self.steps) + 1)
        return Reader(self._source, self._run, side.rank, "*", steps, side.request)

    def events(self, step: int | range | None, values: bool) -> Iterator[TensorEvent]:
        events = self._source.select(
            replace(self._job, pattern=self.pattern, values=values).at(step)
        )
        # A trap's evidence repeats tensors out of order.
        return (event for event in events if event.op != EVIDENCE)

    def events_of(self, key: TensorRef, step: int) -> Iterator[TensorEvent]:
        return self._source.select(self._job.only(key).at(step))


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

    def __init__(self, reader: Reader, step: int, uses: Counter[TensorRef]) -> None:
        self._reader, self._step, self._uses = reader, step, uses
        self._stream = reader.events(step, values=True)
        self._passed: Counter[TensorRef] = Counter()
        self._kept: dict[tuple[TensorRef, int], tuple[TensorEvent, int]] = {}
        self._bytes = 0
        self._again: dict[tuple[TensorRef, int], Iterator[TensorEvent]] = {}

    def take(self, key: TensorRef, number: int) -> TensorEvent | None:
        """None if it has been evicted meanwhile."""
        if (key, number) in self._kept:
            event, uses = self._kept.pop((key, number))
            self._bytes -= _cost(event)
            self._keep(event, number, uses - 1)
            return event
        if number < self._passed[key]:
            return self._read_again(key, number)
        for event in self._stream:
            found = TensorRef.of(event)
            place = self._passed[found]
            self._passed[found] += 1
            wanted = (found, place) == (key, number)
            self._keep(event, place, self._uses[found] - wanted)
            if wanted:
                return event
        return None

    def _keep(self, event: TensorEvent, number: int, uses: int) -> None:
        if uses > 0 and self._bytes + _cost(event) <= LOOKAHEAD_BYTES:
            self._kept[TensorRef.of(event), number] = event, uses
            self._bytes += _cost(event)

    def _read_again(self, key: TensorRef, number: int) -> TensorEvent | None:
        events = self._again.get((key, number)) or islice(
            self._reader.events_of(key, self._step), number, None
        )
        # Only the last query stays open, since each holds a connection.
        self._again = {(key, number + 1): events}
        return next(events, None)


def _cost(event: TensorEvent) -> int:
    return KIB + (0 if event.value is None else stored_size(event.value))


class Occurrence(NamedTuple):
    """An event, and its number among those of its tensor in its step."""

    event: TensorEvent
    number: int


class _Ahead(NamedTuple):
    """An event of B that belongs to a later iteration than the one that was asked for."""

    key: TensorRef
    number: int
    iteration: int


class _Cursor:
    """The events of B that go, one after the other, with those of one tensor of A."""

    def __init__(
        self, lookahead: _Lookahead, keys: tuple[TensorRef, ...], counts: Counter[TensorRef]
    ) -> None:
        self._lookahead = lookahead
        self._places = ((key, number) for key in keys for number in range(counts[key]))
        self._ahead: _Ahead | None = None
        self.unused = sum(counts[key] for key in keys)

    def take(self, iteration: int | None) -> Occurrence | None:
        """The next event, or that of `iteration` where both sides number theirs."""
        ahead = self._ahead
        if ahead and iteration is not None and ahead.iteration > iteration:
            return None
        self._ahead = None
        for key, number in chain([(ahead.key, ahead.number)] if ahead else [], self._places):
            event = self._lookahead.take(key, number)
            if event is None:
                return None
            if iteration is None or event.iteration is None or event.iteration == iteration:
                self.unused -= 1
                return Occurrence(event, number)
            if event.iteration > iteration:
                self._ahead = _Ahead(key, number, event.iteration)
                break
        return None


class Pairs:
    """A's events of one step, in order, each with its partner."""

    def __init__(self, a: Reader, b: Reader, pairing: Pairing) -> None:
        self._a, self._b, self._partners = a, b, pairing.partners
        # Tensors that take the events of one module in turn share the cursor of the first.
        first: dict[tuple[TensorRef, ...], TensorRef] = {}
        self._owners = {
            key: first.setdefault(keys, key) if key in pairing.in_turn else key
            for key, keys in pairing.partners.items()
        }
        owners = set(self._owners.values())
        self._uses = Counter(key for owner in owners for key in self._partners[owner])
        # By A's key, the events of either side that had no partner in the last step.
        self.unmatched: Counter[TensorRef] = Counter()

    def at(self, ours: int, theirs: int) -> Iterator[tuple[Occurrence, Occurrence]]:
        counts = Counter(TensorRef.of(event) for event in self._b.events(theirs, values=False))
        lookahead = _Lookahead(self._b, theirs, self._uses)
        cursors = {
            owner: _Cursor(lookahead, self._partners[owner], counts)
            for owner in self._owners.values()
        }
        self.unmatched = Counter()
        seen: Counter[TensorRef] = Counter()
        for event in self._a.events(ours, values=True):
            key = TensorRef.of(event)
            seen[key] += 1
            if key in self._owners:
                partner = cursors[self._owners[key]].take(event.iteration)
                if partner:
                    yield Occurrence(event, seen[key] - 1), partner
                else:
                    self.unmatched[key] += 1
        self.unmatched += Counter({owner: cursor.unused for owner, cursor in cursors.items()})
