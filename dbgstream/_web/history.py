"""Routes about many tensors: names, recorded statistics, and what `why` and `diff` make of them."""

from dataclasses import fields
from operator import attrgetter
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .._core.errors import Unsupported
from .._core.events import Name
from .._diagnose.diff import diff
from .._diagnose.why import why
from .._listen import Listener
from .._store import Recording, summaries
from . import health
from .exchange import Query, Workers, answer
from .neighbours import neighbourhood

_NAME_FIELDS = [field.name for field in fields(Name)]
_read_name = attrgetter(*_NAME_FIELDS)


def recording_of(listener: Listener) -> Recording:
    if listener.recording is None:
        raise Unsupported("this listener keeps no history: give it record= or history=")
    return listener.recording


class History:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # A diff reads every value, and must not hold up the rest of the page.
        self._workers, self._comparer = Workers(2), Workers(1)

    async def runs(self, request: Request) -> Response:
        return answer(await self._listener.runs() if self._listener.recording else [])

    async def names(self, request: Request) -> Response:
        query = Query(request)
        limit = query.amount("limit", 20_000, 100_000)
        offered, wanted = await self._listener.names(query.pattern(), **query.job()), query.search()

        def work() -> Response:
            names = [name for name in offered if wanted(name.name)]
            # Names hold no floats, and this is polled: `jsonable` is several times slower.
            rows = [dict(zip(_NAME_FIELDS, _read_name(n), strict=True)) for n in names[:limit]]
            return JSONResponse({"names": rows, "total": len(names)})

        return await self._workers.run(request, work)

    async def events(self, request: Request) -> Response:
        query = Query(request)
        arguments: dict[str, Any] = {
            **query.job(),
            **{key: query.text(key) for key in ("name", "op")},
            **{key: bool(query.number(key, 0, 1)) for key in ("nonfinite", "reverse")},
            "slot": query.number("slot"),
            "step": query.steps(),
            "limit": query.amount("limit", 1000, 10_000),
        }
        found = self._listener.events(query.pattern(), values=False, **arguments)
        events = [event async for event in found]
        return await self._workers.answer(request, lambda: events)

    async def series(self, request: Request) -> Response:
        query, recording = Query(request), recording_of(self._listener)
        arguments = {**query.key(), **query.job(), "steps": query.steps()}
        columns = query.amount("columns", 500, 2000)

        def work() -> dict[str, Any]:
            series = summaries.history(recording, **arguments, buckets=columns)
            bad = series["nan"] + series["neg_inf"] + series["pos_inf"]
            return series | {"first_bad": health.only_where(bad, series["first_bad"])}

        return await self._workers.answer(request, work)

    async def map(self, request: Request) -> Response:
        query, recording = Query(request), recording_of(self._listener)
        rows, columns = query.amount("rows", 60, 200), query.amount("columns", 200, 500)
        ends = query.text("first_name"), query.text("last_name")
        arguments = {**query.job(), "steps": query.steps(), "keep": query.search()}

        def work() -> dict[str, Any]:
            whole = summaries.health_map(recording, query.pattern(), **arguments, buckets=columns)
            return health.fit(whole, rows, *ends)

        return await self._workers.answer(request, work)

    async def graph(self, request: Request) -> Response:
        query = Query(request)
        centre = query.required("name"), query.number("slot")
        job, step, occurrence = query.job(), query.step(), query.number("occurrence")
        names = await self._listener.names(**job)
        return await self._workers.answer(
            request,
            lambda: neighbourhood(names, centre, self._listener.recording, job, step, occurrence),
        )

    async def why(self, request: Request) -> Response:
        run, recording = Query(request).text("run"), recording_of(self._listener)

        def work() -> dict[str, Any] | None:
            finding = why(recording, run=run)
            return None if finding is None else finding.to_json()

        return await self._workers.answer(request, work)

    async def diff(self, request: Request) -> Response:
        query, recording = Query(request), recording_of(self._listener)
        arguments: dict[str, Any] = {
            **{key: query.text(key) for key in ("run_a", "run_b")},
            **{key: query.number(key) for key in ("rank_a", "rank_b")},
            "pattern": query.pattern(),
            "step": query.steps(),
        }
        return await self._comparer.answer(request, lambda: diff(recording, **arguments).to_json())
