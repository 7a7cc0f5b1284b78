"""A selection, as conditions on the index of one folder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import Array
from .._core.patterns import matcher
from .._core.selection import Selection
from .folder import Folder, Rank
from .index import Connection


class Part(NamedTuple):
    """What a selection's `run` and `rank` choose in one folder, as it was when the query began."""

    folder: Folder
    ranks: Mapping[int, Rank]  # by id, with `run` as the query's results give it
    is_whole: bool  # no rank of the folder is left out

    @property
    def ids(self) -> str:
        """For SQL's `IN`."""
        return ",".join(map(str, self.ranks))


def chosen_names(
    db: Connection, part: Part, selection: Selection, *columns: str
) -> list[tuple[Any, ...]]:
    """Id, name and further columns of the chosen names, in the order they were offered."""
    head, star, _ = selection.pattern.partition("*")
    exact = selection.name
    if exact is None and not star:
        exact = head
    where, arguments = equalities(name=exact, slot=selection.slot, op=selection.op)
    if head and exact is None:
        # No UTF-8 text holds the byte FF, so this bounds every name with that start.
        where += " AND name >= ? AND name < CAST(? AS TEXT)"
        arguments += [head, head.encode() + b"\xff"]
    rows = db.execute(
        f"SELECT {', '.join(('id', 'name', *columns))} FROM names"
        f" WHERE {where} AND run IN ({part.ids}) ORDER BY id",
        arguments,
    )
    matches = matcher(selection.pattern)
    return [row for row in rows if matches(row[1])]


def chosen_name_ids(db: Connection, part: Part, selection: Selection) -> Array | None:
    """None when any name will do."""
    wanted = (selection.pattern, selection.name, selection.slot, selection.op)
    if wanted == ("*", None, None, None):
        return None
    return np.array([name_id for name_id, _ in chosen_names(db, part, selection)], np.uint32)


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
