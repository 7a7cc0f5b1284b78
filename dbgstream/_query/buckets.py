"""What a history and a health map share: equal stretches of steps, and the records in them."""

from collections.abc import Iterable

import numpy as np

from .._core.dtypes import Array
from .._core.events import TensorEvent, check_index
from .._core.runs import find_run
from .._core.selection import Selection
from .._core.source import Source
from .._store.blocks import COUNT_FIELDS, MOMENT_FIELDS, RECORD

# Later than any step.
NEVER = np.iinfo(np.int64).max
STATS_FIELDS = (*COUNT_FIELDS, *MOMENT_FIELDS)
FIELDS = ("step", "has_stats", *STATS_FIELDS)


class Buckets:
    """At most `most` equal stretches of the selected steps that have been recorded so far."""

    def __init__(self, source: Source, selection: Selection, most: int) -> None:
        runs = source.runs()
        if selection.run is not None:
            named = find_run(runs, selection.run)
            runs = [named] if named else []
        spans = ((info.first_step, info.last_step) for info in runs)
        ends = [step for span in spans for step in span if step is not None]
        steps = selection.steps
        stop = min(steps.stop, max(ends, default=steps.start - 1) + 1)
        self.first = max(steps.start, min(ends, default=0))
        span = max(stop - self.first, 0)
        self.width = min(max(-(-span // check_index("buckets", most, 1)), 1), NEVER)
        self.count = -(-span // self.width)
        # Starting at a later multiple keeps the stride's phase.
        start = self.first + (steps.start - self.first) % steps.step
        self.steps = range(start, stop, steps.step)

    def of(self, steps: Array) -> Array:
        return ((steps - self.first).view(np.uint64) // np.uint64(self.width)).view(np.int64)


def as_records(events: Iterable[TensorEvent]) -> Array:
    """The `FIELDS` of these events, as the index holds them."""
    rows = [
        (event.step, bool(event.stats), *(getattr(event.stats, field, 0) for field in STATS_FIELDS))
        for event in events
    ]
    return np.array(rows, [(field, RECORD[field]) for field in FIELDS])
