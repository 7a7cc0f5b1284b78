"""What a query asks for, checked, and as conditions on the index."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.dtypes import Array
from .._core.errors import InvalidArgument
from .._core.events import check_index, check_text
from .._core.patterns import check_pattern, matcher
from .index import Connection

_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
ALL_STEPS = range(_LOWEST, _HIGHEST + 1)


def step_range(step: int | range | None) -> range:
    """The same steps, ascending, and within what the index can hold."""
    if step is None:
        return ALL_STEPS
    if not isinstance(step, range):
        try:
            step = range(step, operator.index(step) + 1)
        except TypeError:
            raise InvalidArgument(f"step must be a whole number or a range, not {step!r}") from None
    steps = step if step.step > 0 else step[::-1]
    skipped = max(0, -((steps.start - _LOWEST) // steps.step))
    return range(steps.start + skipped * steps.step, min(steps.stop, _HIGHEST + 1), steps.step)


@dataclass(frozen=True)
class Selection:
    pattern: str = "*"
    name: str | None = None
    run: str | None = None
    rank: int | None = None
    steps: range = ALL_STEPS
    slot: int | None = None
    op: str | None = None
    nonfinite: bool = False

    def __post_init__(self) -> None:
        check_pattern(self.pattern)
        for what in ("name", "run", "op"):
            if getattr(self, what) is not None:
                check_text(what, getattr(self, what))
        for what in ("rank", "slot"):
            if getattr(self, what) is not None:
                object.__setattr__(self, what, check_index(what, getattr(self, what)))

    def runs(self, db: Connection) -> list[tuple[int, int | None, int | None]]:
        """The id of each chosen rank of a run, with those of its first and last entries."""
        where, arguments = equalities(run=self.run, rank=self.rank)
        return db.execute(
            f"SELECT id, first_id, last_id FROM runs WHERE {where}", arguments
        ).fetchall()

    def names(self, db: Connection, *columns: str) -> list[tuple[Any, ...]]:
        """Id, name and further columns of the chosen names, in the order they were offered."""
        head, star, _ = self.pattern.partition("*")
        exact = self.name if star or self.name is not None else head
        where, arguments = equalities(
            name=exact, **{"runs.run": self.run}, rank=self.rank, slot=self.slot, op=self.op
        )
        if head and exact is None:
            # No UTF-8 text holds the byte FF, so this bounds every name with that start.
            where += " AND name >= ? AND name < CAST(? AS TEXT)"
            arguments += [head, head.encode() + b"\xff"]
        rows = db.execute(
            f"SELECT {', '.join(('names.id', 'name', *columns))} FROM names"
            f" CROSS JOIN runs ON runs.id = names.run WHERE {where} ORDER BY names.id",
            arguments,
        )
        matches = matcher(self.pattern)
        return [row for row in rows if matches(row[1])]

    def name_ids(self, db: Connection) -> Array | None:
        """None when any name will do."""
        if self.pattern == "*" and (self.name, self.slot, self.op) == (None, None, None):
            return None
        return np.array([row[0] for row in self.names(db)], np.uint32)

    def has_all_steps(self, first: int, last: int) -> bool:
        return self.steps.step == 1 and first in self.steps and last in self.steps

    def has_step(self, steps: Array) -> Array:
        first, last, stride = self.steps[0], self.steps[-1], self.steps.step
        inside = (steps >= first) & (steps <= last)
        if stride > 1 and first < last:
            inside &= (steps - first).view(np.uint64) % np.uint64(stride) == 0
        return inside


def equalities(**wanted: object) -> tuple[str, list[object]]:
    """A WHERE clause and its arguments, for the columns whose value is not None."""
    given = {column: value for column, value in wanted.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in given) or "1", list(given.values())
