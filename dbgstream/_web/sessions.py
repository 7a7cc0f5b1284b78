"""Break rules that last as long as one HTTP response, and the pauses that they hold.

A tab opens a session only while it has break rules, because a browser gives a site six
connections in all. When the connection ends, so do its rules, and the jobs go on.
"""

import secrets
from collections import deque
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus
from starlette.types import Receive, Scope, Send

from .._core.errors import NotFound
from .._core.rules import ActiveRule, Rule, rule_fields
from .._listen import Listener, Pause
from .._listen.listener import borrow_pause
from .exchange import encode
from .held import Held

_ENDINGS = 32


class Sessions:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.open: dict[str, Session] = {}
        self.endings: deque[tuple[str, str]] = deque(maxlen=_ENDINGS)  # a pause's key, and how
        self._held: dict[int, Held] = {}

    def session(self, identifier: str) -> "Session":
        if identifier not in self.open:
            raise NotFound("a break rule needs the `session` of an open GET /api/session")
        return self.open[identifier]

    def pause(self, identifier: int) -> Held:
        """Any of the listener's pauses, whoever's rule made it."""
        if identifier not in self._held:
            forget = partial(self._forget, identifier)
            self._held[identifier] = Held(*borrow_pause(self.listener, identifier, forget))
        return self._held[identifier]

    def _forget(self, identifier: int) -> None:
        held = self._held.pop(identifier)
        self.endings.append((held.key, held.ending()))


class Session:
    """The response: a line of JSON at the start, and one whenever its pauses change."""

    _tasks: TaskGroup

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._id = secrets.token_hex(8)
        self._pauses: list[int] = []
        self._changed = anyio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._sessions.open[self._id] = self
            try:
                self._tasks.start_soon(self._announce, send)
                while (await receive())["type"] != "http.disconnect":
                    pass
            finally:
                del self._sessions.open[self._id]
                self._tasks.cancel_scope.cancel()

    async def add(self, rule: Rule) -> ActiveRule:
        active: ActiveRule = await self._tasks.start(self._own_rule, rule)
        return active

    async def _announce(self, send: Send) -> None:
        headers = [(b"content-type", b"application/x-ndjson")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            # Each line is the whole state, so a slow reader skips lines and queues none.
            self._changed = anyio.Event()
            line = encode({"session": self._id, "pauses": sorted(set(self._pauses))}) + b"\n"
            await send({"type": "http.response.body", "body": line, "more_body": True})
            await self._changed.wait()

    async def _own_rule(self, rule: Rule, task_status: TaskStatus[ActiveRule]) -> None:
        arguments = rule_fields(rule)
        del arguments["mode"]
        async with self._sessions.listener.breakpoints(**arguments) as pauses:
            task_status.started(pauses.rule)
            async for pause in pauses:
                self._tasks.start_soon(self._own_pause, pause)

    async def _own_pause(self, pause: Pause) -> None:
        self._pauses.append(pause.id)
        self._changed.set()
        try:
            await pause.wait_ended()
        finally:
            self._pauses.remove(pause.id)
            self._changed.set()
