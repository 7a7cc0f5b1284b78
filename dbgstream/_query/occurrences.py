"""Which event a name means, of the several that a step may have: loops, calls, evidence.

A trap's evidence is usually a second copy of an event that was watched anyway. Every query
counts the two once, and shows the copy where the event itself has no value. Evidence that
copies no event is an occurrence of its own.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from operator import attrgetter

from .._core.errors import NotFound, OutOfRange
from .._core.events import EVIDENCE, NOT_LOADED, TensorEvent
from .._core.refs import TensorRef
from .._core.selection import Selection
from .._core.source import Source
from .naming import events_of, first_of, has_evidence, nothing_recorded, one_job, usual_first

# Of a longer step, only the first worst event and the newest are listed beside these.
_MOST_OCCURRENCES = 10_000


@dataclass(frozen=True, slots=True)
class Found:
    """An event, and its place among the `occurrences` of its tensor in its step."""

    event: TensorEvent
    occurrence: int = 0
    occurrences: int = 1


def badness(event: TensorEvent | None) -> tuple[bool, bool]:
    """A NaN ranks above an infinity, and that above all else."""
    stats = event.stats if event else None
    return (bool(stats.nan), bool(stats.nonfinite)) if stats else (False, False)


def moment_of(event: TensorEvent) -> tuple[int, float, int]:
    """Sorts one job's events in its own order. Imported ones have no `seq`."""
    return event.seq, event.wall_time, event.iteration or 0


def _fingerprint(event: TensorEvent) -> object:
    """What an event and its evidence share. Means depend on where they were computed."""
    where = event.run, event.rank, event.step, event.name, event.slot, event.shape
    stats = event.stats
    if stats is None:
        return where
    # As text, because a NaN does not equal itself.
    return where, stats.nan, stats.neg_inf, stats.pos_inf, stats.zeros, str(stats.absmax)


def lone_evidence(source: Source, selection: Selection) -> Iterator[TensorEvent]:
    """The selection's evidence that copies none of its events."""
    if not has_evidence(selection):
        return
    evidence = events_of(source, replace(selection, op=EVIDENCE))
    for (run, rank, step), group in groupby(evidence, attrgetter("run", "rank", "step")):
        lone = {_fingerprint(event): event for event in group}
        for event in events_of(source, replace(selection, run=run, rank=rank).at(step)):
            if event.op != EVIDENCE:
                lone.pop(_fingerprint(event), None)
        yield from lone.values()


def counted_events(source: Source, selection: Selection) -> Iterator[TensorEvent]:
    """The selected events without their values, and with no evidence that copies one."""
    lone = {_fingerprint(event) for event in lone_evidence(source, selection)}
    for event in events_of(source, selection):
        if event.op != EVIDENCE or _fingerprint(event) in lone:
            yield event


def numbered(events: Iterable[TensorEvent]) -> Iterator[tuple[int, TensorEvent]]:
    """Each event with its iteration, or if the job gave none, with its place in its step."""
    for _, of_step in groupby(events, attrgetter("step")):
        for place, event in enumerate(of_step):
            yield place if event.iteration is None else event.iteration, event


def newest_step(source: Source, selection: Selection) -> list[TensorEvent]:
    """The events of the selected step that arrived last, in order."""
    newest = first_of(source, replace(selection, reverse=True))
    if newest is None:
        return []
    selection = selection.at(newest.step)
    events = list(islice(counted_events(source, selection), _MOST_OCCURRENCES))
    if len(events) == _MOST_OCCURRENCES:  # the rest must not hide a NaN, or the present
        bad = events_of(source, replace(selection, nonfinite=True))
        for event in (max(bad, key=badness, default=None), newest):
            if event and moment_of(event) > moment_of(events[-1]):
                events.append(event)
    return events


def most_telling(events: Sequence[TensorEvent]) -> int:
    """The place of the first worst event, or if all are finite, of the newest.

    Among equals, one that has its value comes first.
    """
    places = range(len(events))
    has_value = [event.missing == NOT_LOADED for event in events]
    worst = max(places, key=lambda place: (badness(events[place]), has_value[place]))
    if any(badness(events[worst])):
        return worst
    tensors = [usual_first(TensorRef.of(event)) for event in events]
    return min(reversed(places), key=lambda place: (tensors[place], not has_value[place]))


def locate(
    source: Source,
    selection: Selection,
    *,
    iteration: int | None = None,
    occurrence: int | None = None,
    seq: int | None = None,
    saved: bool = False,
) -> Found:
    """The event that a selection of one name means, without its value.

    That is the `most_telling` of the `newest_step` of `one_job`, unless another is asked for.
    `seq` overrules `occurrence`, which shifts when the start of a step is evicted. `saved` prefers
    the event that a trap has saved.
    """
    selection = one_job(source, selection)
    if iteration is not None:
        return _locate_iteration(source, selection, iteration)
    events = newest_step(source, selection)
    if not events:
        raise nothing_recorded(selection)
    if seq is not None:
        return _locate_seq(source, selection.at(events[0].step), events, seq, occurrence)
    if occurrence is None and saved:
        occurrence = _place_of_evidence(source, selection.at(events[0].step), events)
    place = most_telling(events) if occurrence is None else occurrence
    if place >= len(events):
        step = events[0].step
        raise OutOfRange(f"there is no occurrence {place}: step {step} has {len(events)}")
    return Found(_with_best_value(source, selection, events[place]), place, len(events))


def _locate_seq(
    source: Source, step: Selection, events: Sequence[TensorEvent], seq: int, hint: int | None
) -> Found:
    """`hint` chooses where two publishers of one rank have used the same number."""
    places = [place for place, event in enumerate(events) if event.seq == seq]
    if places:
        place = hint if hint is not None and hint in places else places[0]
        return Found(_with_best_value(source, step, events[place]), place, len(events))
    # What `events` leaves out: evidence that copies one of them, and the middle of a long step.
    for event in events_of(source, replace(step, reverse=True)):
        if event.seq == seq:
            copied = _place_of_copy(events, event, hint)
            return Found(event, len(events) - 1 if copied is None else copied, len(events))
    raise NotFound(f"this event of {step.name!r} is not in the recording")


def _place_of_evidence(
    source: Source, step: Selection, events: Sequence[TensorEvent]
) -> int | None:
    copy = first_of(source, replace(step, op=EVIDENCE)) if has_evidence(step) else None
    return None if copy is None else _place_of_copy(events, copy, None)


def _place_of_copy(
    events: Sequence[TensorEvent], copy: TensorEvent, hint: int | None
) -> int | None:
    alike = [at for at, event in enumerate(events) if _fingerprint(event) == _fingerprint(copy)]
    return hint if hint in alike else next(iter(alike), None)


def _locate_iteration(source: Source, selection: Selection, iteration: int) -> Found:
    """In the newest step that has this iteration."""
    newest_first = events_of(source, replace(selection, reverse=True))
    for step, _ in groupby(newest_first, attrgetter("step")):
        chosen, total = None, 0
        for number, event in numbered(counted_events(source, selection.at(step))):
            if number == iteration:
                chosen = event, total
            total += 1
        if chosen:
            event, place = chosen
            return Found(_with_best_value(source, selection, event), place, total)
    raise NotFound(f"{selection.name!r} has no iteration {iteration} there")


def _with_best_value(source: Source, selection: Selection, event: TensorEvent) -> TensorEvent:
    """The event, or its evidence if only that has a value."""
    if event.missing != NOT_LOADED and has_evidence(selection):
        for copy in events_of(source, replace(selection, op=EVIDENCE).at(event.step)):
            if copy.missing == NOT_LOADED and _fingerprint(copy) == _fingerprint(event):
                return copy
    return event


def load(source: Source, found: Found) -> Found:
    """Reads the value. Those passed on the way are read too, so it starts at the nearer end."""
    event = found.event
    is_bad = any(badness(event))
    selection = Selection(
        run=event.run,
        rank=event.rank,
        nonfinite=is_bad,
        reverse=not is_bad and 2 * found.occurrence >= found.occurrences,
    )
    for candidate in source.select(selection.only(event).at(event.step)):
        is_alike = _fingerprint(candidate) == _fingerprint(event)
        if is_alike and moment_of(candidate) == moment_of(event):
            return replace(found, event=candidate)
    return found
