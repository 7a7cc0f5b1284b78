"""Choosing among the events that one tensor has in one step, as in a loop."""

from collections.abc import Mapping
from typing import Any

from .._core.events import TensorEvent
from .._core.source import Source


def badness(event: TensorEvent | None) -> tuple[bool, bool]:
    """A NaN ranks above an infinity, and that above all else."""
    stats = event.stats if event else None
    return (bool(stats.nan), bool(stats.nonfinite)) if stats else (False, False)


def moment_of(event: TensorEvent) -> tuple[int, float, int]:
    """Sorts one job's events in its own order. Imported ones have no `seq`."""
    return event.seq, event.wall_time, event.iteration or 0


def first_worst(source: Source, filters: Mapping[str, Any]) -> TensorEvent | None:
    """The first event with a NaN, else with an infinity, without its value."""
    worst = None
    for event in source.events(**filters, values=False, nonfinite=True):
        if badness(event) > badness(worst):
            worst = event
        if all(badness(worst)):
            break
    return worst


def with_value(
    source: Source, filters: Mapping[str, Any], event: TensorEvent, *, is_late: bool
) -> TensorEvent:
    """Reads the event again. The values passed on the way are read too, so take the near end."""
    narrowed = {**filters, "step": event.step, "nonfinite": any(badness(event))}
    events = source.events(**narrowed, reverse=is_late)
    return next(
        (e for e in events if moment_of(e) == moment_of(event) and e.key == event.key), event
    )
