"""Routes about the live listener: its status, its rules and its pauses."""

import time
from collections.abc import Callable
from dataclasses import fields

from starlette.requests import Request
from starlette.responses import Response

from .._core import arrays, edits
from .._core.dtypes import Array
from .._core.errors import InvalidArgument, Unsupported
from .._core.events import TensorEvent
from .._core.jsonable import jsonable
from .._core.rules import Rule
from .._listen import Listener
from .._query import values
from .._store.npy import read_npy_bytes
from .exchange import BODY_BYTES, Parameters, Workers, answer, read_body, read_object
from .held import Held
from .sessions import Session, Sessions

_RULE_FIELDS = [field.name for field in fields(Rule)]


class ControlRoutes:
    def __init__(self, listener: Listener, sessions: Sessions, workers: Workers) -> None:
        self._listener, self._sessions, self._workers = listener, sessions, workers

    async def status(self, request: Request) -> Response:
        status = await self._listener.status()
        data = jsonable(status)
        launches = {job.publisher: job.launch for job in status.jobs}
        for pause in data["pauses"]:
            held = self._sessions.pause(pause["id"])
            pause |= {"editable": held.pause.editable, "edits": held.edits}
            pause |= {"read_only": held.pause.read_only, "can_skip": held.pause.can_skip}
            pause |= {"launch": launches[pause["publisher"]], "seq": held.original.seq}
            pause |= {"key": held.key, "revision": held.revision, "seconds_left": held.seconds_left}
        return answer({**data, "time": time.time(), "endings": dict(self._sessions.endings)})

    async def session(self, request: Request) -> Session:
        return Session(self._sessions)

    async def watch(self, request: Request) -> Response:
        arguments = await read_object(request, [*_RULE_FIELDS, "session"])
        session = str(arguments.pop("session", ""))
        rule = Rule(**{"pattern": "", **arguments})
        if rule.mode == "break":
            return answer(await self._sessions.session(session).add(rule))
        return answer(await self._listener.watch(**arguments))

    async def unwatch(self, request: Request) -> Response:
        await self._listener.unwatch(request.path_params["id"])
        return answer({})

    async def resume(self, request: Request, steps: bool = False) -> Response:
        held = self._held(request)
        async with held.editing:
            held.check(Parameters(request).text("revision"))
            is_confirmed = await held.release(steps)
        return answer({} if is_confirmed else {"unconfirmed": True})

    async def skip(self, request: Request) -> Response:
        await self._held(request).pause.skip()
        return answer({})

    async def edit(self, request: Request) -> Response:
        held = self._editable(request)
        arguments = await read_object(request, ["where", "value"])
        where, value = arguments.get("where"), arguments.get("value")
        if not isinstance(where, str) or not isinstance(value, str | int | float):
            raise InvalidArgument('an edit is like {"where": "nonfinite", "value": "0"}')
        return await self._change(request, held, lambda: _edit(held.event, where, str(value)))

    async def replace(self, request: Request) -> Response:
        held = self._editable(request)
        event = held.original
        assert event.value is not None
        # The file may hold a wider type than the tensor: bfloat16 is saved as float32.
        body = await read_body(request, 8 * arrays.stored_size(event.value) + BODY_BYTES)
        return await self._change(request, held, lambda: _read(body, event))

    async def revert(self, request: Request) -> Response:
        held = self._held(request)
        async with held.editing:
            held.check(Parameters(request).text("revision"))
            held.keep(None)
        return answer({"revision": held.revision, "edits": held.edits})

    async def _change(self, request: Request, held: Held, make: Callable[[], Array]) -> Response:
        def draft() -> Array | None:
            value, original = make(), held.original.value
            assert original is not None
            if held.draft is not None and edits.is_same(value, held.draft):
                return held.draft
            return None if edits.is_same(value, original) else value

        async with held.editing:
            held.check(Parameters(request).text("revision"))
            value = await self._workers.run(request, draft)
            if value is not held.draft:
                held.keep(value)
        return answer({"revision": held.revision, "edits": held.edits})

    def _held(self, request: Request) -> Held:
        return self._sessions.pause(request.path_params["id"])

    def _editable(self, request: Request) -> Held:
        held = self._held(request)
        if not held.pause.editable:
            raise Unsupported(f"this tensor cannot be edited: {held.pause.read_only}")
        return held


def _read(file: bytearray, event: TensorEvent) -> Array:
    array = edits.convert(read_npy_bytes(file), event.dtype)
    return edits.replacement(array, event.dtype, event.shape)


def _edit(event: TensorEvent, where: str, text: str) -> Array:
    assert event.value is not None
    constant = values.parse_constant(text, event.dtype)
    if where == "nonfinite":
        if constant.ndim:
            raise InvalidArgument("non-finite values are replaced with one number, not a list")
        return values.replace_nonfinite(event.value, constant)
    edited = event.value.copy()
    part = values.take(edited, values.parse_index(where))
    part[...] = edits.replacement(constant, event.dtype, part.shape if constant.ndim else ())
    return edited
