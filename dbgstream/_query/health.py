"""The health map: every name over every step. Counts are summed, so no NaN is ever hidden."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._core.dtypes import Array
from .._core.selection import Selection
from .._store import Recording
from .._store.records import Records
from .buckets import NEVER, Buckets, as_records
from .occurrences import lone_evidence
from .order import execution_order

_MOST_CELLS = 1 << 22
_STEPS_FOR_ORDER = 32
_FIELDS = ("step", "has_stats", "nan", "neg_inf", "pos_inf", "absmax")


@dataclass(frozen=True)
class HealthMap:
    """A row for each name. Column `j` covers `width` steps from `first_step + j * width`.

    `absmax` is NaN where no element was finite. `first_bad` is the cell's first step with a NaN,
    or else with an infinity, and means nothing where it has neither.
    """

    names: list[str]
    first_step: int
    width: int
    events: Array
    nan: Array
    inf: Array
    absmax: Array
    first_bad: Array


def health_map(
    recording: Recording,
    selection: Selection,
    buckets: int = 200,
    keep: Callable[[str], bool] = lambda name: True,
) -> HealthMap:
    """Rows are the names to `keep` that have events, in order of execution.

    With very many rows there are fewer columns than `buckets`.
    """
    records = Records(recording, selection, keep)
    evidence = [event for event in lone_evidence(recording, selection) if keep(event.name)]
    names = list(dict.fromkeys([*records.names, *(event.name for event in evidence)]))
    cuts = Buckets(recording, selection, min(buckets, max(_MOST_CELLS // (len(names) or 1), 1)))
    cells = _Cells(len(names), cuts)
    for rows, page in records.pages(cuts.steps, _FIELDS):
        cells.add(rows, page)
    if evidence:
        row_of = {name: row for row, name in enumerate(names)}
        rows = np.array([row_of[event.name] for event in evidence])
        cells.add(rows, as_records(evidence))
    rows = np.flatnonzero(cells.first_steps < NEVER)
    present = [names[row] for row in rows.tolist()]
    # A name's first step shows where it belongs among those that were there before.
    first_steps = np.unique(cells.first_steps[rows])[::-1][:_STEPS_FOR_ORDER].tolist()
    seen = [[names[row] for row in _as_computed(records, step)] for step in first_steps]
    order = next((each for each in seen if set(each) == set(present)), None)
    if order is None:
        declared = recording.names(run=selection.run, rank=selection.rank)
        order = execution_order(present, declared, seen)
    return cells.map(names, order)


def _as_computed(records: Records, step: int) -> list[int]:
    """The rows that have an event in this step, in the job's own order."""
    first: dict[int, tuple[int, int]] = {}
    for rows, page in records.pages(range(step, step + 1), ("id", "step", "seq")):
        order = np.lexsort((page["id"], page["seq"]))
        distinct, places = np.unique(rows[order], return_index=True)
        moments = zip(*(page[key][order[places]].tolist() for key in ("seq", "id")), strict=True)
        for row, moment in zip(distinct.tolist(), moments, strict=True):
            first[row] = min(first.get(row, moment), moment)
    return sorted(first, key=first.__getitem__)


class _Cells:
    def __init__(self, rows: int, cuts: Buckets) -> None:
        self._cuts = cuts
        self._shape = rows, cuts.count
        size = rows * cuts.count
        self.first_steps = np.full(rows, NEVER)
        self._events, self._nan, self._inf = (np.zeros(size, np.int64) for _ in range(3))
        self._first_nan, self._first_inf = np.full(size, NEVER), np.full(size, NEVER)
        self._absmax = np.full(size, np.nan)

    def add(self, rows: Array, records: Array) -> None:
        steps = records["step"]
        cells = rows * self._cuts.count + self._cuts.of(steps)
        np.minimum.at(self.first_steps, rows, steps)
        np.add.at(self._events, cells, 1)
        np.fmax.at(self._absmax, cells, np.where(records["has_stats"], records["absmax"], np.nan))
        for total, first, counts in (
            (self._nan, self._first_nan, records["nan"]),
            (self._inf, self._first_inf, records["neg_inf"] + records["pos_inf"]),
        ):
            bad = np.flatnonzero(counts)
            # Capped, so that absurd counts from a peer cannot add up to zero.
            np.add.at(total, cells[bad], np.minimum(counts[bad], 1 << 40).astype(np.int64))
            np.minimum.at(first, cells[bad], steps[bad])

    def map(self, names: list[str], order: list[str]) -> HealthMap:
        row_of = {name: row for row, name in enumerate(names)}
        rows = np.array([row_of[name] for name in order], np.int64)
        first_bad = np.where(self._nan > 0, self._first_nan, self._first_inf)
        planes = (self._events, self._nan, self._inf, self._absmax, first_bad)
        chosen = (plane.reshape(self._shape)[rows] for plane in planes)
        return HealthMap(order, self._cuts.first, self._cuts.width, *chosen)
