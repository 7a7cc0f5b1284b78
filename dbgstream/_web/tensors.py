"""Routes about one tensor, recorded or paused: its description, its picture and its file."""

import asyncio
import io
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib import format as npy_format
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from .._core import arrays, limits
from .._core.dtypes import Array
from .._core.errors import NotFound, OutOfRange
from .._core.events import NOT_LOADED, TensorEvent
from .._listen import Listener
from .._query import values
from .._query.occurrences import badness, first_worst, moment_of, with_value
from .._store import Recording
from .._store.npy import storable
from . import grid
from .exchange import Query, Workers, answer
from .history import recording_of
from .sessions import Sessions

T = TypeVar("T")

_BINS = 48
_POSITIONS = 8
_OCCURRENCES = 10_000
_KEPT_SECONDS = 60


class _Found(NamedTuple):
    """An event, and its place among those of its name and step."""

    event: TensorEvent
    occurrence: int = 0
    occurrences: int = 1

    @property
    def value(self) -> Array:
        if self.event.value is None:
            raise NotFound(f"{self.event.name!r} has no value here: {self.event.missing}")
        return self.event.value


def _occurrences(recording: Recording, where: dict[str, Any]) -> list[TensorEvent]:
    events = list(recording.events(**where, values=False, limit=_OCCURRENCES))
    if len(events) == _OCCURRENCES:  # the rest must not hide a NaN, or the present
        newest = next(recording.events(**where, values=False, reverse=True, limit=1), None)
        for event in filter(None, (first_worst(recording, where), newest)):
            if moment_of(event) > moment_of(events[-1]):
                events.append(event)
    return events


def _most_telling(events: list[TensorEvent]) -> int:
    """The place of the first bad one, or else of the newest."""
    # A trap saves the value of a tensor whose gate let only statistics through.
    ranks = [(badness(event), event.missing == NOT_LOADED) for event in events]
    first = ranks.index(max(ranks))
    if any(badness(events[first])):
        return first
    alike = ranks[first], events[first].key
    return max(i for i, event in enumerate(events) if (ranks[i], event.key) == alike)


class _Reader:
    """Finds recorded events, and keeps the last value so that slicing it reads nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # one large tensor in memory, not one a thread
        self._last: tuple[object, TensorEvent] | None = None

    def forget(self) -> None:
        self._last = None

    def find(self, recording: Recording, query: Query) -> _Found:
        where, step = {**query.key(), **query.job()}, query.step()
        if step is None:
            newest = recording.events(**where, values=False, reverse=True, limit=1)
            step = next((event.step for event in newest), None)
        where["step"] = step
        events = _occurrences(recording, where)
        if not events:
            at = "" if step is None else f" at step {step}"
            raise NotFound(f"nothing is recorded of {where['name']!r}{at}")
        chosen = query.number("occurrence")
        if chosen is None:
            chosen = _most_telling(events)
        if chosen >= len(events):
            raise OutOfRange(f"there is no occurrence {chosen}: step {step} has {len(events)}")
        wanted = events[chosen]
        identity = wanted.run, wanted.rank, wanted.key, wanted.step, wanted.seq, chosen
        with self._lock:
            kept = self._last
            if kept is None or kept[0] != identity:
                kept = self._last = None
                is_late = chosen == len(events) - 1 and not any(badness(wanted))
                kept = self._last = identity, with_value(recording, where, wanted, is_late=is_late)
        return _Found(kept[1], chosen, len(events))


class Tensors:
    def __init__(self, listener: Listener, sessions: Sessions, workers: Workers) -> None:
        self._listener, self._sessions, self._workers = listener, sessions, workers
        self._reader = _Reader()
        self._expiry: asyncio.TimerHandle | None = None

    async def describe(self, request: Request) -> Response:
        return await self._with_tensor(request, lambda found: answer(_describe(found)))

    async def picture(self, request: Request) -> Response:
        query = Query(request)
        size = query.amount("rows", 64, 512), query.amount("columns", 64, 512)
        box, axes = query.text("box") or "", (query.number("row_axis"), query.number("column_axis"))
        return await self._with_tensor(
            request, lambda found: answer(grid.picture(found.value, box, axes, *size))
        )

    async def download(self, request: Request) -> Response:
        def respond(found: _Found) -> Response:
            stem = re.sub(r"[^A-Za-z0-9.]+", "_", found.event.name)[-100:].strip("._") or "tensor"
            disposition = f'attachment; filename="{stem}-step{found.event.step}.npy"'
            return StreamingResponse(
                _npy_chunks(storable(found.value)),
                headers={"content-disposition": disposition},
                media_type="application/octet-stream",
            )

        return await self._with_tensor(request, respond)

    async def _with_tensor(self, request: Request, use: Callable[[_Found], T]) -> T:
        query = Query(request)
        if (pause := query.number("pause")) is not None:
            found = _Found(self._sessions.pause(pause).event)
            return await self._workers.run(request, lambda: use(found))
        recording = recording_of(self._listener)
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._reader.forget)
        return await self._workers.run(request, lambda: use(self._reader.find(recording, query)))


def _npy_chunks(array: Array) -> Iterator[bytes | memoryview]:
    header = io.BytesIO()
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(header, fields)
    yield header.getvalue()
    data = arrays.byte_view(array)
    yield from (data[start : start + limits.MIB] for start in range(0, len(data), limits.MIB))


def _first_places(mask: Array) -> Iterator[tuple[int, ...]]:
    flat, start = mask.reshape(-1), 0
    for _ in range(min(int(np.count_nonzero(flat)), _POSITIONS)):
        start += int(flat[start:].argmax()) + 1
        yield tuple(map(int, np.unravel_index(start - 1, mask.shape)))


def _describe(found: _Found) -> dict[str, Any]:
    value, stats = found.event.value, found.event.stats
    description: dict[str, Any] = {**found._asdict(), "histogram": None, "nonfinite": []}
    if value is not None and stats is not None:
        bin_edges, counts = values.histogram(value, stats, _BINS)
        description["histogram"] = {"edges": bin_edges, "counts": counts}
        if stats.nonfinite:
            # NaN alone if there is any: a mask's infinities would crowd it out.
            found_at = _first_places(np.isnan(value) if stats.nan else np.isinf(value))
            description["nonfinite"] = [
                {"index": index, "value": grid.exact(value[index])} for index in found_at
            ]
    return description
