"""One name's statistics over steps. Counts are summed, so no NaN is ever hidden."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from .._core.dtypes import Array
from .._core.events import TensorEvent
from .._core.pooling import Moments, pool_groups
from .._core.selection import Selection
from .._store import Recording
from .._store.blocks import COUNT_FIELDS, MOMENT_FIELDS
from .._store.records import Records
from .buckets import FIELDS, NEVER, Buckets, as_records
from .occurrences import counted_events, lone_evidence, numbered

_PAGE_EVENTS = 1 << 14
_POOLED_BY: dict[str, np.ufunc] = {
    **dict.fromkeys(("events", *COUNT_FIELDS), np.add),
    **dict.fromkeys(("first_step", "first_nan", "first_inf", "min"), np.fmin),
    **dict.fromkeys(("last_step", "max", "absmax"), np.fmax),
}


@dataclass(frozen=True)
class History:
    """Arrays with an element for each stretch of steps that has events.

    From `count` on they are the `Stats` of the stretch's tensors, as if those were one.
    `first_nan` and `first_inf` are steps, and mean nothing where there is no such value.
    """

    first_step: Array
    last_step: Array
    events: Array
    first_nan: Array
    first_inf: Array
    count: Array
    nan: Array
    neg_inf: Array
    pos_inf: Array
    zeros: Array
    min: Array
    max: Array
    mean: Array
    std: Array
    absmax: Array

    @property
    def nonfinite(self) -> Array:
        return np.asarray(self.nan + self.neg_inf + self.pos_inf)

    @property
    def first_bad(self) -> Array:
        """The first step with a NaN, or else with an infinity."""
        return np.where(self.nan > 0, self.first_nan, self.first_inf)


def history(
    recording: Recording, selection: Selection, buckets: int = 1000, iteration: int | None = None
) -> History:
    """Pools the selected events, or those of one `iteration`, into at most `buckets`."""
    cuts = Buckets(recording, selection, buckets)
    total = unpooled([])
    for records in _pages(recording, selection.at(cuts.steps), iteration):
        parts = vars(total), vars(_from_records(records))
        joined = {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
        total = _pooled(History(**joined), cuts)
    return total


def unpooled(events: Iterable[TensorEvent]) -> History:
    """With an element for each event."""
    return _from_records(as_records(events))


def _pages(recording: Recording, selection: Selection, iteration: int | None) -> Iterator[Array]:
    if iteration is None:
        for _, records in Records(recording, selection).pages(selection.steps, FIELDS):
            yield records
        events = lone_evidence(recording, selection)
    else:
        every = numbered(counted_events(recording, selection))
        events = (event for number, event in every if number == iteration)
    while page := list(islice(events, _PAGE_EVENTS)):
        yield as_records(page)


def _from_records(records: Array) -> History:
    steps = records["step"]
    return History(
        first_step=steps,
        last_step=steps,
        events=np.ones(len(steps), np.int64),
        first_nan=np.where(records["nan"], steps, NEVER),
        first_inf=np.where(records["neg_inf"] | records["pos_inf"], steps, NEVER),
        **{field: records[field].astype(np.int64) for field in COUNT_FIELDS},
        **{key: np.where(records["has_stats"], records[key], np.nan) for key in MOMENT_FIELDS},
    )


def _pooled(unsorted: History, cuts: Buckets) -> History:
    order = np.argsort(unsorted.first_step, kind="stable")
    parts = History(**{field: column[order] for field, column in vars(unsorted).items()})
    _, starts = np.unique(cuts.of(parts.first_step), return_index=True)
    whole = pool_groups(Moments(parts.count - parts.nonfinite, parts.mean, parts.std), starts)
    rest = {key: pool.reduceat(getattr(parts, key), starts) for key, pool in _POOLED_BY.items()}
    return History(mean=whole.mean, std=whole.std, **rest)
