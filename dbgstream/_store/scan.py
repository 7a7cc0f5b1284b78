"""One pass over the chosen records of one folder, while its writer carries on.

Each page is read in a transaction of its own, because an open one makes the writer's log grow.
Between pages blocks may be merged or evicted, so the position is an event's id, not a block's.
Reading a page changes nothing here, so that it can be repeated.
"""

import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from .._core.dtypes import Array
from .._core.patterns import selects_request
from .._core.selection import Selection
from . import blocks
from .blocks import Row
from .index import Connection
from .selection import Part, chosen_name_ids, has_all_steps, has_step

_PAGE_BLOCKS = 256


class Chosen(NamedTuple):
    """What a scan wants of one block."""

    records: Array  # in no particular order
    layouts: str  # the block's, as JSON


@dataclass(frozen=True)
class Scan:
    """What is left to read: the events with ids from `low` to `high`."""

    selection: Selection
    fields: tuple[str, ...]
    low: int
    high: int
    names: Array | None  # sorted ids; None for all
    runs: Array | None

    @classmethod
    def begin(
        cls, part: Part, selection: Selection, fields: tuple[str, ...], names: Array | None = None
    ) -> Self:
        """`names` are sorted ids, in place of the names that `selection` would choose."""
        ranks = part.ranks.values()
        low = min((rank.first_id for rank in ranks if rank.first_id), default=1)
        high = max((rank.last_id for rank in ranks if rank.last_id), default=0)
        if names is None:
            names = part.folder.read(lambda db: chosen_name_ids(db, part, selection))
        else:
            names = names.astype(np.uint32)
        if not selection.steps or (names is not None and not names.size):
            high = 0
        runs = np.array(list(part.ranks)) if names is None and not part.is_whole else None
        return cls(selection, fields, low, high, names, runs)

    @property
    def finished(self) -> bool:
        return self.low > self.high

    def next_page(self, db: Connection, enough: int) -> tuple[list[Chosen], Self]:
        """Whole blocks' worth of records, until there are `enough`, and the rest of the scan."""
        page = []
        with closing(self._rows(db)) as rows:
            for scanned, row in enumerate(rows, 1):
                records = self._chosen(db, row)
                if records.size:
                    page.append(Chosen(records, row.layouts))
                    enough -= records.size
                if enough <= 0 or scanned == _PAGE_BLOCKS:
                    if self.selection.reverse:
                        return page, replace(self, high=row.id - 1)
                    return page, replace(self, low=row.last_id + 1)
        return page, replace(self, high=0)

    def _rows(self, db: Connection) -> Generator[Row, None, None]:
        steps = self.selection.steps
        query = f"""{blocks.SELECT}
            WHERE id BETWEEN coalesce((SELECT max(id) FROM blocks WHERE id <= ?), 0) AND ?
            AND last_id >= ? AND last_step >= ? AND first_step <= ? AND nonfinite >= ?
            AND (? = '' OR instr(layouts, ?))
            ORDER BY id {"DESC" if self.selection.reverse else "ASC"}"""
        arguments = (self.low, self.high, self.low, steps[0], steps[-1], self.selection.nonfinite)
        # Spares the parsing of blocks that cannot hold the request. Layouts are JSON.
        literal = json.dumps(max((self.selection.request or "").split("*"), key=len))[1:-1]
        with closing(db.execute(query, (*arguments, literal, literal))) as cursor:
            yield from map(Row._make, cursor)

    def _chosen(self, db: Connection, row: Row) -> Array:
        """Each test decodes only its own field, so records that fail one cost little."""
        stored = blocks.fetch(db, row, self.names)

        def field(name: str) -> Array:
            return blocks.decode(row, stored, (name,))[name]

        if not has_all_steps(self.selection, row.first_step, row.last_step):
            stored = stored[has_step(self.selection, field("step"))]
        if self.selection.request is not None and len(stored):
            layouts = blocks.parse_layouts(row.layouts)
            fits = [selects_request(self.selection.request, request) for *_, request in layouts]
            stored = stored[np.array(fits)[field("layout")]]
        if self.runs is not None:
            stored = stored[np.isin(field("run"), self.runs)]
        if self.selection.nonfinite:
            stored = stored[
                blocks.is_nonfinite(blocks.decode(row, stored, blocks.NONFINITE_FIELDS))
            ]
        if row.id < self.low or row.last_id > self.high:
            ids = field("id")
            stored = stored[(ids >= self.low) & (ids <= self.high)]
        return blocks.decode(row, stored, self.fields)
