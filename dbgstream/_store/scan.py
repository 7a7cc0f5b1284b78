"""One pass over the chosen records of one directory, while its writer carries on.

Each page is read in a transaction of its own, because an open one makes the writer's log grow.
Between pages blocks may be merged or evicted, so the position is an event's id, not a block's.
"""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from .._core.dtypes import Array
from .._core.selection import Selection
from . import blocks
from .blocks import Row
from .index import Connection, scalar
from .selection import chosen_name_ids, chosen_runs, has_all_steps, has_step

_PAGE_BLOCKS = 256

# Records, in no particular order, and the layouts of their block as JSON.
Page = list[tuple[Array, str]]


class Scan:
    """Covers what was written when it was made. Make it, and read each page, in a transaction."""

    def __init__(
        self,
        db: Connection,
        selection: Selection,
        fields: tuple[str, ...] = blocks.FIELDS,
        names: Array | None = None,
    ) -> None:
        """`names` are sorted ids, in place of the names that `selection` would choose."""
        self._db = db
        self._selection = selection
        self._fields = fields
        self._reverse = selection.reverse
        runs = [run for run in chosen_runs(selection, db) if run[1] is not None]
        self._low = min((first or 0 for _, first, _ in runs), default=1)
        self._high = max((last or 0 for _, _, last in runs), default=0)
        self._names = chosen_name_ids(selection, db) if names is None else names.astype(np.uint32)
        self._runs = None
        if self._names is None and len(runs) < scalar(db, "SELECT count(first_id) FROM runs"):
            self._runs = np.array([run_id for run_id, _, _ in runs])
        if not selection.steps or (self._names is not None and not self._names.size):
            self._high = 0

    @property
    def finished(self) -> bool:
        return self._low > self._high

    def next_page(self, enough: int) -> Page:
        """Whole blocks' worth of records, until there are `enough`. It may be empty."""
        page: Page = []
        with closing(self._rows()) as rows:
            for scanned, row in enumerate(rows, 1):
                records = self._chosen(row)
                if self._reverse:
                    self._high = row.id - 1
                else:
                    self._low = row.last_id + 1
                if records.size:
                    page.append((records, row.layouts))
                    enough -= records.size
                if enough <= 0 or scanned == _PAGE_BLOCKS:
                    return page
        self._high = 0
        return page

    def _rows(self) -> Generator[Row, None, None]:
        steps = self._selection.steps
        query = f"""{blocks.SELECT}
            WHERE id BETWEEN coalesce((SELECT max(id) FROM blocks WHERE id <= ?), 0) AND ?
            AND last_id >= ? AND last_step >= ? AND first_step <= ? AND nonfinite >= ?
            ORDER BY id {"DESC" if self._reverse else "ASC"}"""
        ids = (self._low, self._high, self._low)
        arguments = (*ids, steps[0], steps[-1], bool(self._selection.nonfinite))
        with closing(self._db.execute(query, arguments)) as cursor:
            yield from map(Row._make, cursor)

    def _chosen(self, row: Row) -> Array:
        """Each test decodes only its own field, so records that fail one cost little."""
        stored = blocks.fetch(self._db, row, self._names)

        def field(name: str) -> Array:
            return blocks.decode(row, stored, (name,))[name]

        if not has_all_steps(self._selection, row.first_step, row.last_step):
            stored = stored[has_step(self._selection, field("step"))]
        if self._runs is not None:
            stored = stored[np.isin(field("run"), self._runs)]
        if self._selection.nonfinite:
            stored = stored[
                blocks.is_nonfinite(blocks.decode(row, stored, blocks.NONFINITE_FIELDS))
            ]
        if row.id < self._low or row.last_id > self._high:
            ids = field("id")
            stored = stored[(ids >= self._low) & (ids <= self._high)]
        return blocks.decode(row, stored, self._fields)
