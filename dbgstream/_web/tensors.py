"""Routes about one tensor, recorded or paused: its description, its picture and its file."""

import asyncio
import io
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.lib import format as npy_format
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from .._core import arrays, limits
from .._core.dtypes import Array
from .._core.errors import NotFound
from .._core.events import TensorEvent
from .._core.jsonable import jsonable
from .._listen.listener import Listener, fault_of
from .._query import values
from .._query.occurrences import Found, load, locate
from .._store import Recording
from .._store.npy import storable
from . import grid
from .exchange import Parameters, Workers, answer
from .history import recording_of
from .sample import sample
from .sessions import Sessions

T = TypeVar("T")

_BINS = 48
_POSITIONS = 8
_KEPT_SECONDS = 60


def _value_of(found: Found) -> Array:
    if found.event.value is None:
        raise NotFound(f"{found.event.name!r} has no value here: {found.event.missing}")
    return found.event.value


@dataclass
class _Kept:
    identity: object
    event: TensorEvent

    @cached_property
    def survey(self) -> dict[str, Any]:
        return _survey(self.event)


class _Reader:
    """Finds recorded events, and keeps the last value so that slicing it reads nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # one large tensor in memory, not one a thread
        self._last: _Kept | None = None

    def forget(self) -> None:
        self._last = None

    def find(self, recording: Recording, query: Parameters) -> Found:
        found = locate(
            recording,
            query.tensor(),
            occurrence=query.number("occurrence"),
            seq=query.number("seq"),
            saved=bool(query.number("saved", 0, 1)),
        )
        event = found.event
        identity = event.run, event.rank, event.key, event.step, event.seq, found.occurrence
        with self._lock:
            kept = self._last
            if kept is None or kept.identity != identity:
                kept = self._last = None  # before the next is read
                kept = self._last = _Kept(identity, load(recording, found).event)
        return replace(found, event=kept.event)

    def describe(self, found: Found) -> Response:
        """The page asks again when it pins the step of a tensor that it shows."""
        kept = self._last
        survey = kept.survey if kept and kept.event is found.event else _survey(found.event)
        return answer(jsonable(found) | survey)


class TensorRoutes:
    def __init__(self, listener: Listener, sessions: Sessions, workers: Workers) -> None:
        self._listener, self._sessions, self._workers = listener, sessions, workers
        self._reader = _Reader()
        self._expiry: asyncio.TimerHandle | None = None

    async def describe(self, request: Request) -> Response:
        return await self._with_tensor(request, self._reader.describe)

    async def picture(self, request: Request) -> Response:
        query = Parameters(request)
        size = query.amount("rows", 64, 512), query.amount("columns", 64, 512)
        box, axes = query.text("box") or "", (query.number("row_axis"), query.number("column_axis"))
        return await self._with_tensor(
            request, lambda found: answer(grid.picture(_value_of(found), box, axes, *size))
        )

    async def sample(self, request: Request) -> Response:
        query = Parameters(request)
        row, axis = query.number("row") or 0, query.number("axis") or 0
        return await self._with_tensor(
            request, lambda found: answer(sample(_value_of(found), row, axis))
        )

    async def download(self, request: Request) -> Response:
        def respond(found: Found) -> Response:
            stem = re.sub(r"[^A-Za-z0-9.]+", "_", found.event.name)[-100:].strip("._") or "tensor"
            disposition = f'attachment; filename="{stem}-step{found.event.step}.npy"'
            return StreamingResponse(
                _npy_chunks(storable(_value_of(found))),
                headers={"content-disposition": disposition},
                media_type="application/octet-stream",
            )

        return await self._with_tensor(request, respond)

    async def _with_tensor(self, request: Request, use: Callable[[Found], T]) -> T:
        query = Parameters(request)
        pause = query.number("pause")
        if pause is not None:
            paused = self._sessions.pause(pause)
            if query.text("revision") not in (None, paused.revision):
                raise NotFound("the paused value has been edited since")
            found = Found(paused.event)
            return await self._workers.run(request, lambda: use(found))
        if query.text("fault") is not None:
            fault = await fault_of(self._listener, query.required("fault"))
            held = Found(await fault.tensor(query.required("name"), rank=query.number("rank")))
            return await self._workers.run(request, lambda: use(held))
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


def _survey(event: TensorEvent) -> dict[str, Any]:
    value, stats = event.value, event.stats
    description: dict[str, Any] = {"histogram": None, "nonfinite": []}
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
