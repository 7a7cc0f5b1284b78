"""A selection, as conditions on the index."""

from typing import Any

import numpy as np

from .._core.dtypes import Array
from .._core.patterns import matcher
from .._core.selection import Selection
from .index import Connection


def chosen_runs(selection: Selection, db: Connection) -> list[tuple[int, int | None, int | None]]:
    """The id of each chosen rank of a run, with those of its first and last entries."""
    where, arguments = equalities(run=selection.run, rank=selection.rank)
    return db.execute(f"SELECT id, first_id, last_id FROM runs WHERE {where}", arguments).fetchall()


def chosen_names(selection: Selection, db: Connection, *columns: str) -> list[tuple[Any, ...]]:
    """Id, name and further columns of the chosen names, in the order they were offered."""
    head, star, _ = selection.pattern.partition("*")
    exact = selection.name if star or selection.name is not None else head
    where, arguments = equalities(
        name=exact,
        **{"runs.run": selection.run},
        rank=selection.rank,
        slot=selection.slot,
        op=selection.op,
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
    matches = matcher(selection.pattern)
    return [row for row in rows if matches(row[1])]


def chosen_name_ids(selection: Selection, db: Connection) -> Array | None:
    """None when any name will do."""
    if selection.pattern == "*" and (selection.name, selection.slot, selection.op) == (
        None,
        None,
        None,
    ):
        return None
    return np.array([row[0] for row in chosen_names(selection, db)], np.uint32)


def has_all_steps(selection: Selection, first: int, last: int) -> bool:
    return selection.steps.step == 1 and first in selection.steps and last in selection.steps


def has_step(selection: Selection, steps: Array) -> Array:
    first, last, stride = selection.steps[0], selection.steps[-1], selection.steps.step
    inside = (steps >= first) & (steps <= last)
    if stride > 1 and first < last:
        inside &= (steps - first).view(np.uint64) % np.uint64(stride) == 0
    return inside


def equalities(**wanted: object) -> tuple[str, list[object]]:
    """A WHERE clause and its arguments, for the columns whose value is not None."""
    given = {column: value for column, value in wanted.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in given) or "1", list(given.values())
