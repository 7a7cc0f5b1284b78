"""Statistics over buckets of steps, for charts. Counts are summed, so no NaN is ever hidden."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._core.dtypes import Array
from .._core.events import check_index
from .._core.selection import Selection, step_range
from . import reader
from .blocks import COUNT_FIELDS, MOMENT_FIELDS, RECORD
from .recording import Recording, directories_of

_MOST_CELLS = 1 << 22
_NEVER = np.iinfo(np.int64).max

Columns = dict[str, Array]


@dataclass(frozen=True, slots=True)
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


class _Buckets:
    """Equal cuts of the chosen steps that have been recorded so far."""

    def __init__(self, recording: Recording, selection: Selection, most: int) -> None:
        ends = [
            step
            for run in recording.runs()
            if selection.run in (None, run.run)
            for step in (run.first_step, run.last_step)
            if step is not None
        ]
        steps = selection.steps
        stop = min(steps.stop, max(ends, default=steps.start - 1) + 1)
        self.first = max(steps.start, min(ends, default=0))
        span = max(stop - self.first, 0)
        self.width = min(max(-(-span // check_index("buckets", most, 1)), 1), _NEVER)
        self.count = -(-span // self.width)
        # Starting at a later multiple keeps the stride's phase.
        start = self.first + (steps.start - self.first) % steps.step
        self.selection = replace(selection, steps=range(start, stop, steps.step))

    def of(self, steps: Array) -> Array:
        return ((steps - self.first).view(np.uint64) // np.uint64(self.width)).view(np.int64)


def history(
    recording: Recording,
    name: str,
    *,
    run: str | None = None,
    rank: int | None = None,
    slot: int | None = None,
    op: str | None = None,
    steps: range | None = None,
    buckets: int = 1000,
) -> Columns:
    """One name's statistics, as if each bucket's tensors were one. Empty buckets are left out.

    The columns are those of `Stats`, with `first_step`, `last_step`, `events` and `first_bad`.
    """
    cuts = _Buckets(
        recording, Selection("*", name, run, rank, step_range(steps), slot, op), buckets
    )
    fields = ("step", "has_stats", *COUNT_FIELDS, *MOMENT_FIELDS)
    total = _columns(np.zeros(0, [(field, RECORD[field]) for field in fields]))
    for directory in directories_of(recording):
        for records in reader.records(directory, cuts.selection, fields):
            new = _columns(records)
            total = _pooled({key: np.concatenate((total[key], new[key])) for key in new}, cuts)
    first_nan, first_inf = total.pop("first_nan"), total.pop("first_inf")
    return total | {"first_bad": np.where(total["nan"] > 0, first_nan, first_inf)}


def _columns(records: Array) -> Columns:
    steps = records["step"]
    columns = {"first_step": steps, "last_step": steps, "events": np.ones(len(steps), np.int64)}
    columns |= {field: records[field].astype(np.int64) for field in COUNT_FIELDS}
    columns |= {key: np.where(records["has_stats"], records[key], np.nan) for key in MOMENT_FIELDS}
    columns["first_nan"] = np.where(records["nan"], steps, _NEVER)
    columns["first_inf"] = np.where(records["neg_inf"] | records["pos_inf"], steps, _NEVER)
    return columns


_POOLED_BY: dict[str, np.ufunc] = {
    **dict.fromkeys(("events", *COUNT_FIELDS), np.add),
    **dict.fromkeys(("first_step", "first_nan", "first_inf", "min"), np.fmin),
    **dict.fromkeys(("last_step", "max", "absmax"), np.fmax),
}


def _pooled(columns: Columns, cuts: _Buckets) -> Columns:
    order = np.argsort(columns["first_step"], kind="stable")
    parts = {key: column[order] for key, column in columns.items()}
    _, starts, bucket = np.unique(cuts.of(parts["first_step"]), True, True)
    whole = {key: pool.reduceat(parts[key], starts) for key, pool in _POOLED_BY.items()}
    finite = parts["count"] - parts["nan"] - parts["neg_inf"] - parts["pos_inf"]
    counted = ~np.isnan(parts["mean"]) & (finite > 0)

    def summed(terms: Array) -> Array:
        return np.add.reduceat(np.where(counted, terms, 0), starts)

    with np.errstate(all="ignore"):
        share = finite / summed(finite)[bucket]
        # By a power of two, which is exact, so that no square overflows.
        exponent = np.frexp(whole["absmax"])[1]
        mean, std = (np.ldexp(parts[key], -exponent[bucket]) for key in ("mean", "std"))
        centre = summed(share * mean)
        spread = np.sqrt(summed(share * (std**2 + (mean - centre[bucket]) ** 2)))
        for key, scaled in (("mean", centre), ("std", spread)):
            whole[key] = np.where(summed(finite), np.ldexp(scaled, exponent), np.nan)
    return whole


def health_map(
    recording: Recording,
    pattern: str = "*",
    *,
    run: str | None = None,
    rank: int | None = None,
    slot: int | None = None,
    op: str | None = None,
    steps: range | None = None,
    buckets: int = 200,
    keep: Callable[[str], bool] = lambda name: True,
) -> HealthMap:
    """Rows are the names to `keep` that have events, in order of their first.

    With very many rows there are fewer columns than `buckets`.
    """
    selection = Selection(pattern, None, run, rank, step_range(steps), slot, op)
    known = {path: reader.name_ids(path, selection) for path in directories_of(recording)}
    wanted = [name for pairs in known.values() for _, name in pairs if keep(name)]
    row_of = {name: row for row, name in enumerate(dict.fromkeys(wanted))}
    cuts = _Buckets(recording, selection, min(buckets, max(_MOST_CELLS // (len(row_of) or 1), 1)))
    cells = _Cells(len(row_of), cuts)
    for directory, pairs in known.items():
        chosen = [(number, row_of[name]) for number, name in pairs if name in row_of]
        if chosen:
            ids, rows = np.array(chosen).T
            table = np.zeros(ids[-1] - ids[0] + 1, np.int64)
            table[ids - ids[0]] = rows
            for records in reader.records(directory, cuts.selection, _Cells.FIELDS, ids):
                cells.add(table[records["name"] - ids[0]], records)
    labels, order = list(row_of), cells.rows_by_arrival()
    return cells.map([labels[row] for row in order.tolist()], order)


class _Cells:
    FIELDS = ("id", "name", "step", "has_stats", "nan", "neg_inf", "pos_inf", "absmax")

    def __init__(self, rows: int, cuts: _Buckets) -> None:
        self._cuts = cuts
        self._shape = rows, cuts.count
        size = rows * cuts.count
        self._first_id = np.full(rows, _NEVER)
        self._events, self._nan, self._inf = (np.zeros(size, np.int64) for _ in range(3))
        self._first_nan, self._first_inf = np.full(size, _NEVER), np.full(size, _NEVER)
        self._absmax = np.full(size, np.nan)

    def add(self, rows: Array, records: Array) -> None:
        steps = records["step"]
        cells = rows * self._cuts.count + self._cuts.of(steps)
        np.minimum.at(self._first_id, rows, records["id"])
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

    def rows_by_arrival(self) -> Array:
        return np.argsort(self._first_id, kind="stable")[: np.sum(self._first_id < _NEVER)]

    def map(self, names: list[str], rows: Array) -> HealthMap:
        first_bad = np.where(self._nan > 0, self._first_nan, self._first_inf)
        planes = (self._events, self._nan, self._inf, self._absmax, first_bad)
        chosen = (plane.reshape(self._shape)[rows] for plane in planes)
        return HealthMap(names, self._cuts.first, self._cuts.width, *chosen)
