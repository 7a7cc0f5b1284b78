"""What every route shares: checked parameters in, JSON out, and errors as status codes."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from .._core import errors, limits
from .._core.errors import InvalidArgument, LimitExceeded
from .._core.events import check_text
from .._core.jsonable import jsonable
from .._core.patterns import check_pattern, matcher
from .._core.selection import Selection, step_range

T = TypeVar("T")

BODY_BYTES = 64 * limits.KIB
# Far enough from the ends of 64 bits that a difference of two steps fits.
_LARGEST = (1 << 62) - 1
_STATUS = {
    errors.InvalidArgument: 400,
    errors.OutOfRange: 400,
    errors.Unauthorized: 401,
    errors.NotFound: 404,
    errors.PauseEnded: 410,
    errors.LimitExceeded: 413,
    errors.Unsupported: 422,
}


def encode(data: Any) -> bytes:
    return json.dumps(jsonable(data), separators=(",", ":")).encode()


def answer(data: Any, status: int = 200) -> Response:
    return Response(encode(data), status, media_type="application/json")


def refusal(error: Exception, status: int | None = None) -> Response:
    known = (code for kind, code in _STATUS.items() if isinstance(error, kind))
    return answer(
        {"error": type(error).__name__, "message": str(error)}, status or next(known, 503)
    )


class Parameters:
    """A request's query string, read with checks."""

    def __init__(self, request: Request) -> None:
        self._given = request.query_params

    def text(self, key: str) -> str | None:
        value = self._given.get(key)
        if value is not None:
            check_text(key, value)
        return value

    def required(self, key: str) -> str:
        value = self.text(key)
        if value is None:
            raise InvalidArgument(f"the parameter {key} is missing")
        return value

    def number(self, key: str, lowest: int = 0, highest: int = _LARGEST) -> int | None:
        text = self.text(key)
        if text is None:
            return None
        with suppress(ValueError):
            if lowest <= int(text) <= highest:
                return int(text)
        raise InvalidArgument(f"{key} must be a whole number from {lowest} to {highest}: {text!r}")

    def amount(self, key: str, default: int, highest: int) -> int:
        return self.number(key, 1, highest) or default

    def step(self, key: str = "step") -> int | None:
        return self.number(key, -_LARGEST)

    def steps(self) -> range | None:
        first, last = self.step("first_step"), self.step("last_step")
        if first is None and last is None:
            first = last = self.step()
        if first is None and last is None:
            return None
        if first is None or last is None or first > last:
            raise InvalidArgument("give first_step and last_step together, and in that order")
        return range(first, last + 1)

    def pattern(self) -> str:
        pattern = self._given.get("pattern", "*")
        check_pattern(pattern)
        return pattern

    def search(self) -> Callable[[str], bool]:
        """A test for names, from a pattern that ignores case."""
        matches = matcher((self.text("search") or "*").lower())
        return lambda name: matches(name.lower())

    def selection(self) -> Selection:
        """The names that match `pattern`, in the chosen jobs and steps."""
        run, rank = self.text("run"), self.number("rank")
        return Selection(self.pattern(), run=run, rank=rank, steps=step_range(self.steps()))

    def tensor(self) -> Selection:
        """The same, for the one `name`. Without `slot` or `op`, any will do."""
        name, slot, op = self.required("name"), self.number("slot"), self.text("op")
        return replace(self.selection(), name=name, slot=slot, op=op)


async def read_body(request: Request, most: int) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise LimitExceeded(f"the request's body is past its limit of {most} bytes")
    return body


async def read_object(request: Request, allowed: Collection[str]) -> dict[str, Any]:
    body = await read_body(request, BODY_BYTES)
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the request's body is not JSON: {error}") from None
    if not isinstance(data, dict) or not data.keys() <= set(allowed):
        raise InvalidArgument(
            f"the body must be a JSON object with fields of: {', '.join(allowed)}"
        )
    return data


class Workers:
    """Runs queries off the event loop, in threads that ingest never waits for."""

    def __init__(self, count: int) -> None:
        self._turns = anyio.Semaphore(count)
        self._threads = anyio.CapacityLimiter(count)

    async def run(self, request: Request, work: Callable[[], T]) -> T:
        async with self._turns:
            # Dragging a slider abandons many requests while they wait here.
            if await request.is_disconnected():
                raise ClientDisconnect
            return await anyio.to_thread.run_sync(work, limiter=self._threads)

    async def answer(self, request: Request, work: Callable[[], Any]) -> Response:
        return await self.run(request, lambda: answer(work()))
