"""A tensor's statistics over steps, folded into a few rows without hiding a NaN."""

import math
from dataclasses import dataclass, replace

from .._core.events import TensorEvent
from .describe import BAD, bad_counts, number, span
from .terminal import Line, print_table


@dataclass(frozen=True, slots=True)
class _Row:
    first: int
    last: int
    iteration: int | None = None
    events: int = 1
    finite: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    std: float = 0.0
    bad: tuple[int, int, int] = (0, 0, 0)

    @classmethod
    def of(cls, event: TensorEvent, iteration: int) -> "_Row":
        row, stats = cls(event.step, event.step, iteration), event.stats
        if stats is None:
            return row
        row = replace(row, bad=(stats.nan, stats.neg_inf, stats.pos_inf))
        if math.isnan(stats.min):
            return row
        finite = stats.count - stats.nonfinite
        return replace(
            row, finite=finite, low=stats.min, high=stats.max, mean=stats.mean, std=stats.std
        )

    def __add__(self, other: "_Row") -> "_Row":
        finite = self.finite + other.finite
        new = other.finite / (finite or 1)
        old = 1 - new
        apart = math.sqrt(old * new) * 2 * (other.mean / 2 - self.mean / 2)
        return _Row(
            min(self.first, other.first),
            max(self.last, other.last),
            None,
            self.events + other.events,
            finite,
            min(self.low, other.low),
            max(self.high, other.high),
            old * self.mean + new * other.mean,
            math.hypot(math.sqrt(old) * self.std, math.sqrt(new) * other.std, apart),
            (self.bad[0] + other.bad[0], self.bad[1] + other.bad[1], self.bad[2] + other.bad[2]),
        )


class History:
    """Takes any number of events in constant memory. Rows double in size when they run out."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._rows: list[_Row] = []
        self._row_events = 1
        self._loops = False
        self.events = 0
        self.first_bad: TensorEvent | None = None

    def add(self, event: TensorEvent, iteration: int) -> None:
        self.events += 1
        self._loops |= bool(iteration)
        row, rows = _Row.of(event, iteration), self._rows
        if self.first_bad is None and any(row.bad):
            self.first_bad = event
        if len(rows) == self._most_rows and rows[-1].events == self._row_events:
            rows[:] = [sum(rows[i + 1 : i + 2], rows[i]) for i in range(0, len(rows), 2)]
            self._row_events *= 2
        if rows and rows[-1].events < self._row_events:
            rows[-1] += row
        else:
            rows.append(row)

    def print(self) -> None:
        single = all(row.finite + sum(row.bad) == 1 for row in self._rows)
        numbers = [">VALUE"] if single else [">MIN", ">MAX", ">MEAN", ">STD"]
        print_table(
            ["STEP", ">ITERATION", *numbers, "NOT FINITE"],
            [self._cells(row, len(numbers)) for row in self._rows],
        )

    def _cells(self, row: _Row, columns: int) -> Line:
        numbers = (row.low, row.high, row.mean, row.std)[:columns]
        return [
            span(row.first, row.last),
            str(row.iteration) if self._loops and self._row_events == 1 else "",
            *(number(x) if row.finite else "-" for x in numbers),
            (bad_counts(*row.bad), BAD),
        ]
