"""A pause as the page holds it: with an edit that every tab shares until the job gets it."""

import secrets
import time
from typing import Literal

import anyio

from .._core.dtypes import Array
from .._core.errors import InvalidArgument
from .._core.events import TensorEvent
from .._listen import Pause

_DESCRIPTION = set(TensorEvent.__slots__) - {"value", "_stats"}
_LATENCY_SECONDS = 1.0  # the job's clock started before the listener heard of the pause


class Held:
    """A pause, and the edited value that resuming will send. `event` shows that value.

    `key` names the pause, as its id cannot once a listener restarts, and `revision` the value.
    """

    def __init__(self, pause: Pause, deadline: float) -> None:
        self.pause = pause
        self.original = pause.event
        self.event = pause.event
        self.draft: Array | None = None
        self.edits = 0
        self.key = self.revision = secrets.token_hex(8)
        self.editing = anyio.Lock()
        self._deadline = deadline
        self._is_releasing = False

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def check(self, revision: str | None) -> None:
        """Refuses to act for someone who has seen another value than this."""
        if revision not in (None, self.revision):
            raise InvalidArgument("the value has just been changed elsewhere: look at it first")

    def keep(self, draft: Array | None) -> None:
        self.draft, self.event = draft, self.original
        self.revision = secrets.token_hex(8)
        self.edits = 0 if draft is None else self.edits + 1
        if draft is not None:
            same = {field: getattr(self.event, field) for field in _DESCRIPTION}
            self.event = TensorEvent(**same, value=draft)

    async def release(self, steps: bool) -> bool:
        """Whether the job has confirmed that it took the edit, if there is one."""
        self._is_releasing = True
        try:
            return await (self.pause.step if steps else self.pause.resume)(self.draft)
        finally:
            self._is_releasing = False

    def ending(self) -> Literal["released", "timeout", "other"]:
        """How the pause is ending. Only a release takes the edit along."""
        if self._is_releasing:
            return "released"
        return "timeout" if self.seconds_left < _LATENCY_SECONDS else "other"
