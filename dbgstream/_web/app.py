"""The table of routes."""

import shlex
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route

from .._core.errors import Error, Unsupported
from .._core.paths import StrPath
from .._listen.listener import Listener, jobs_of
from .._listen.viewer import Viewer, last_written
from . import files
from .control import ControlRoutes
from .exchange import Workers, answer, refusal
from .faults import FaultRoutes
from .guard import Guard, has_token
from .history import HistoryRoutes, recording_of
from .idle import idle_rules
from .metrics import exposition
from .overview import OverviewRoutes
from .sessions import Sessions
from .tensors import TensorRoutes


def make_app(listener: Listener, local: bool, record: StrPath | None = None) -> Starlette:
    """`local` says that the page is bound to loopback, and so knows its own host names."""
    files.contents()
    sessions, workers = Sessions(listener), Workers(2)
    control, history = ControlRoutes(listener, sessions, workers), HistoryRoutes(listener)
    faults, overview = FaultRoutes(listener), OverviewRoutes(listener)
    is_read_only = isinstance(listener, Viewer)
    tensors = TensorRoutes(listener, sessions, workers)

    async def page(request: Request) -> Response:
        # Without the token the page still loads, to use one that it has kept or to ask for it.
        status = 200 if has_token(request, listener.token) else 401
        return files.file("index.html", status)

    async def health(request: Request) -> Response:
        if (await listener.status()).record_error is None:
            return answer({"status": "ok"})
        return answer({"status": "the recording cannot be written"}, 503)

    async def metrics(request: Request) -> Response:
        text = exposition(await listener.status(), jobs_of(listener))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def about(request: Request) -> Response:
        directory = record or (await listener.status()).record
        again = directory and shlex.join(["dbgstream", "view", str(Path(directory).absolute())])

        def work() -> dict[str, Any]:
            written = last_written(recording_of(listener)) if is_read_only else None
            return {"read_only": is_read_only, "written": written, "again": again}

        return await workers.answer(request, work)

    table: dict[str, Callable[[Request], Awaitable[Any]]] = {
        "GET /": page,
        "GET /healthz": health,
        "GET /metrics": metrics,
        "GET /api/status": control.status,
        "GET /api/about": about,
        "GET /api/session": control.session,
        "POST /api/rules": control.watch,
        "GET /api/rules/idle": partial(idle_rules, listener, workers),
        "DELETE /api/rules/{id:int}": control.unwatch,
        "POST /api/pauses/{id:int}/edit": control.edit,
        "POST /api/pauses/{id:int}/replace": control.replace,
        "POST /api/pauses/{id:int}/revert": control.revert,
        "POST /api/pauses/{id:int}/resume": control.resume,
        "POST /api/pauses/{id:int}/step": partial(control.resume, steps=True),
        "POST /api/pauses/{id:int}/skip": control.skip,
        "GET /api/faults/{id}": faults.describe,
        "POST /api/faults/{id}": faults.decide,
        "POST /api/trap": faults.set_policy,
        "GET /api/vitals": overview.vitals,
        "GET /api/story": overview.story,
        "GET /api/faulty": overview.faulty,
        "GET /api/runs": history.runs,
        "GET /api/names": history.names,
        "GET /api/events": history.events,
        "GET /api/requests": history.requests,
        "GET /api/series": history.series,
        "GET /api/map": history.map,
        "GET /api/graph": history.graph,
        "GET /api/why": overview.why,
        "GET /api/diff": history.diff,
        "GET /api/tensor": tensors.describe,
        "GET /api/tensor/grid": tensors.picture,
        "GET /api/tensor/sample": tensors.sample,
        "GET /api/tensor/npy": tensors.download,
    }
    if is_read_only:
        table |= {key: _read_only for key in table if not key.startswith("GET ")}
    routes = [Route(key.split()[1], use, methods=key.split()[:1]) for key, use in table.items()]
    return Starlette(
        routes=[*routes, Mount("/static", routes=[Route("/{name:path}", files.static)])],
        middleware=[Middleware(Guard, listener.token, local)],
        exception_handlers={Error: _refuse, ClientDisconnect: _refuse},
    )


async def _read_only(request: Request) -> Response:
    raise Unsupported("this page shows a recording, and can change nothing")


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal(error)
