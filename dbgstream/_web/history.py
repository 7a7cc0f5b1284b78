"""Routes about many tensors: names, recorded statistics, the graph, and the diff of two runs."""

from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .._core.errors import Unsupported
from .._core.events import Name, check_choice
from .._core.vitals import MEASURES
from .._diagnose.diff import diff
from .._listen import Listener
from .._query import layers
from .._query.buckets import STATS_FIELDS
from .._query.health import health_map
from .._query.naming import events_of
from .._query.neighbours import neighbourhood
from .._query.questions import AskHistory
from .._query.requests import list_requests
from .._store import Recording
from . import health
from .exchange import Parameters, Workers, answer

_NAME_FIELDS = [field.name for field in fields(Name)]
_SERIES_FIELDS = ("first_step", "last_step", "events", *STATS_FIELDS)
_TENSORS = "tensors"
_read_name = attrgetter(*_NAME_FIELDS)


def recording_of(listener: Listener) -> Recording:
    if listener.recording is None:
        raise Unsupported("this listener keeps no history: give it record= or history=")
    return listener.recording


class HistoryRoutes:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # A diff reads every value, and must not hold up the rest of the page.
        self._workers, self._comparer = Workers(2), Workers(1)

    async def runs(self, request: Request) -> Response:
        return answer(await self._listener.runs() if self._listener.recording else [])

    async def names(self, request: Request) -> Response:
        query = Parameters(request)
        limit = query.amount("limit", 20_000, 100_000)
        chosen, wanted = query.selection(), query.search()
        offered = await self._listener.names(chosen.pattern, run=chosen.run, rank=chosen.rank)

        def work() -> Response:
            names = [name for name in offered if wanted(name.name)]
            # Names hold no floats, and this is polled: `jsonable` is several times slower.
            rows = [dict(zip(_NAME_FIELDS, _read_name(n), strict=True)) for n in names[:limit]]
            return JSONResponse({"names": rows, "total": len(names)})

        return await self._workers.run(request, work)

    async def events(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        selection = replace(
            query.selection(),
            name=query.text("name"),
            slot=query.number("slot"),
            op=query.text("op"),
            request=query.text("request"),
            nonfinite=bool(query.number("nonfinite", 0, 1)),
            reverse=bool(query.number("reverse", 0, 1)),
            limit=query.amount("limit", 1000, 10_000),
        )
        return await self._workers.answer(request, lambda: list(events_of(recording, selection)))

    async def requests(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        is_bad, before = bool(query.number("nonfinite", 0, 1)), query.step("before")
        selection = replace(query.selection(), request=query.text("request"), nonfinite=is_bad)
        if before is not None:
            selection = selection.at(range(selection.steps.start, before))
        limit = query.amount("limit", 100, 1000)
        return await self._workers.answer(
            request, lambda: list_requests(recording, selection, limit)
        )

    async def series(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        question = AskHistory(query.tensor(), buckets=query.amount("columns", 500, 2000))

        def work() -> dict[str, Any]:
            series = question.answer(recording)
            columns = {key: vars(series)[key] for key in _SERIES_FIELDS}
            return columns | {"first_bad": health.only_where(series.nonfinite, series.first_bad)}

        return await self._workers.answer(request, work)

    async def map(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        rows, columns = query.amount("rows", 60, 200), query.amount("columns", 200, 500)
        ends = query.text("first_name"), query.text("last_name")
        selection, keep = query.selection(), query.search()
        layer_rows = query.amount("layer_rows", rows, 200)
        wanted = query.text("measure") or _TENSORS
        check_choice("measure", wanted, ("auto", _TENSORS, *MEASURES))

        def work() -> dict[str, Any]:
            offered = [*layers.measures(recording, selection), _TENSORS]
            measure = offered[0] if wanted == "auto" else wanted
            chosen = {"measure": measure, "measures": offered}
            if measure == _TENSORS:
                whole = health_map(recording, selection, columns, keep)
                return health.fit(whole, rows, *ends) | chosen
            whole = layers.layer_map(recording, selection, measure, columns, keep)
            return health.fit(whole, layer_rows, *ends) | chosen

        return await self._workers.answer(request, work)

    async def graph(self, request: Request) -> Response:
        query, recording = Parameters(request), self._listener.recording
        centre, occurrence = query.tensor(), query.number("occurrence")
        names = await self._listener.names(run=centre.run, rank=centre.rank)
        return await self._workers.answer(
            request, lambda: neighbourhood(names, recording, centre, occurrence)
        )

    async def diff(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        arguments: dict[str, Any] = {
            **{key: query.text(key) for key in ("run_a", "run_b")},
            **{key: query.number(key) for key in ("rank_a", "rank_b")},
            "pattern": query.pattern(),
            "step": query.steps(),
            "step_offset": query.step("step_offset") or 0,
        }
        return await self._comparer.answer(request, lambda: diff(recording, **arguments).to_json())
