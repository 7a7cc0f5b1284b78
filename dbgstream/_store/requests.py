"""Which requests a folder has events of. Their ids are in the layouts of the blocks."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from .._core.events import RequestInfo
from .._core.selection import Selection
from . import blocks
from .index import Connection
from .scan import Chosen, Scan
from .selection import Part

_FIELDS = ("run", "layout", "step", "wall_time", *blocks.NONFINITE_FIELDS)


def latest(part: Part, selection: Selection, count: int) -> list[RequestInfo]:
    """The selected requests of the `count` highest steps. Reads only the blocks that have them."""
    scan = Scan.begin(part, replace(selection, request=selection.request or "*"), _FIELDS)
    spans = part.folder.read(_spans)
    found: list[RequestInfo] = []
    lowest = selection.steps.start
    for first_id, last_id, last_step in spans:
        if last_step < lowest:
            break
        rest = replace(scan, low=max(first_id, scan.low), high=min(last_id, scan.high))
        while not rest.finished:
            page, rest = part.folder.read(partial(rest.next_page, enough=1))
            found = merged([*found, *(info for chosen in page for info in _of(part, chosen))])
        steps = heapq.nlargest(count, {info.step for info in found})
        if len(steps) == count:
            lowest = steps[-1]
            found = [info for info in found if info.step >= lowest]
    return found


def merged(pieces: Iterable[RequestInfo]) -> list[RequestInfo]:
    """One entry for each request, where several blocks or folders have some of its events."""
    whole: dict[object, RequestInfo] = {}
    for piece in pieces:
        key = piece.request, piece.run, piece.rank, piece.step
        other = whole.get(key)
        if other:
            piece = replace(
                piece,
                wall_time=min(piece.wall_time, other.wall_time),
                events=piece.events + other.events,
                nonfinite=piece.nonfinite + other.nonfinite,
            )
        whole[key] = piece
    return list(whole.values())


def _spans(db: Connection) -> list[tuple[int, int, int]]:
    return db.execute(
        "SELECT id, last_id, last_step FROM blocks ORDER BY last_step DESC"
    ).fetchall()


def _of(part: Part, chosen: Chosen) -> Iterator[RequestInfo]:
    records, layouts = chosen.records, blocks.parse_layouts(chosen.layouts)
    keys = np.stack([records["run"], records["layout"], records["step"]], axis=1)
    groups, places, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    bad = np.bincount(places.ravel(), blocks.is_nonfinite(records)).astype(int)
    times = np.full(len(groups), np.inf)
    np.minimum.at(times, places.ravel(), records["wall_time"])
    columns = groups.tolist(), times.tolist(), counts.tolist(), bad.tolist()
    for (run_id, layout, step), *totals in zip(*columns, strict=True):
        *_, request = layouts[layout]
        rank = part.ranks[run_id]
        yield RequestInfo(request or "", rank.run, rank.rank, step, *totals)
