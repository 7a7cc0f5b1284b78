"""Routes about many tensors: names, recorded statistics, and what `why` and `diff` make of them."""

from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .._core.errors import Unsupported
from .._core.events import Name
from .._diagnose.diff import diff
from .._diagnose.why import why
from .._listen import Listener
from .._query.buckets import STATS_FIELDS
from .._query.health import health_map
from .._query.naming import events_of
from .._query.neighbours import neighbourhood
from .._query.questions import AskHistory
from .._store import Recording
from . import health
from .exchange import Parameters, Workers, answer

_NAME_FIELDS = [field.name for field in fields(Name)]
_SERIES_FIELDS = ("first_step", "last_step", "events", *STATS_FIELDS)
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
            nonfinite=bool(query.number("nonfinite", 0, 1)),
            reverse=bool(query.number("reverse", 0, 1)),
            limit=query.amount("limit", 1000, 10_000),
        )
        return await self._workers.answer(request, lambda: list(events_of(recording, selection)))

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
        return await self._workers.answer(
            request,
            lambda: health.fit(health_map(recording, selection, columns, keep), rows, *ends),
        )

    async def graph(self, request: Request) -> Response:
        query, recording = Parameters(request), self._listener.recording
        centre, occurrence = query.tensor(), query.number("occurrence")
        names = await self._listener.names(run=centre.run, rank=centre.rank)
        return await self._workers.answer(
            request, lambda: neighbourhood(names, recording, centre, occurrence)
        )

    async def why(self, request: Request) -> Response:
        run, recording = Parameters(request).text("run"), recording_of(self._listener)

        def work() -> dict[str, Any] | None:
            finding = why(recording, run=run)
            if finding is None:
                return None
            shown = finding.to_json()
            del shown["recipe"]  # only a replay needs it, and it can be large
            if finding.culprit and finding.culprit.operands:
                shown["culprit"]["call"] = finding.culprit.call
            return shown

        return await self._workers.answer(request, work)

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
