"""Break rules that last as long as one HTTP response, and the pauses that they hold.

A tab opens a session only while it has break rules, because a browser gives a site six
connections in all. When the connection ends, so do its rules, and the jobs go on.
"""

import secrets
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus
from starlette.types import Receive, Scope, Send

from .._core.dtypes import Array
from .._core.errors import NotFound
from .._core.events import TensorEvent
from .._core.rules import ActiveRule, Rule, rule_fields
from .._listen import Listener, Pause
from .._listen.listener import borrow_pause
from .exchange import encode

_DESCRIPTION = set(TensorEvent.__slots__) - {"value", "_stats"}


class Held:
    """A pause, and the edited value that resuming will send. `event` shows that value.

    `revision` names that value. It is random, because a restarted listener reuses pause ids.
    """

    def __init__(self, pause: Pause) -> None:
        self.pause = pause
        self.original = pause.event
        self.event = pause.event
        self.draft: Array | None = None
        self.edits = 0
        self.revision = secrets.token_hex(8)
        self.editing = anyio.Lock()

    def keep(self, draft: Array | None) -> None:
        self.draft, self.event = draft, self.original
        self.revision = secrets.token_hex(8)
        self.edits = 0 if draft is None else self.edits + 1
        if draft is not None:
            same = {field: getattr(self.event, field) for field in _DESCRIPTION}
            self.event = TensorEvent(**same, value=draft)


class Sessions:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.open: dict[str, Session] = {}
        self._held: dict[int, Held] = {}

    def session(self, identifier: str) -> "Session":
        if identifier not in self.open:
            raise NotFound("a break rule needs the `session` of an open GET /api/session")
        return self.open[identifier]

    def pause(self, identifier: int) -> Held:
        """Any of the listener's pauses, whoever's rule made it."""
        if identifier not in self._held:
            forget = partial(self._held.pop, identifier)
            self._held[identifier] = Held(borrow_pause(self.listener, identifier, forget))
        return self._held[identifier]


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
