"""A listener on a thread of its own, so that a test may block without starving it."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from .._core.limits import GIB
from .._core.rules import ActiveRule, Rule
from .._core.status import Status
from .._listen import Listener
from .._store import Recording


class BackgroundListener:
    """Listens on a free loopback port, and keeps what arrives in a temporary `recording`.

    `watch` holds the first rules; a plain pattern among them asks for values. The methods
    block. For subscriptions and breakpoints, connect a `Client` with `url` and `token`.
    """

    url: str
    token: str
    recording: Recording

    def __init__(self, watch: str | Rule | Iterable[str | Rule] = "*") -> None:
        wishes = [watch] if isinstance(watch, str | Rule) else watch
        self._rules = [w if isinstance(w, Rule) else Rule(w, "values") for w in wishes]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            listener = self._portal.call(partial(Listener, 0, history=4 * GIB, rules=self._rules))
            self._listener = stack.enter_context(self._portal.wrap_async_context_manager(listener))
            assert listener.recording is not None
            self.url, self.token, self.recording = listener.url, listener.token, listener.recording
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def watch(self, pattern: str, **options: Any) -> ActiveRule:
        """As `Listener.watch`."""
        return self._portal.call(partial(self._listener.watch, pattern, **options))

    def unwatch(self, rule: ActiveRule | int) -> None:
        self._portal.call(self._listener.unwatch, rule)

    def status(self) -> Status:
        return self._portal.call(self._listener.status)
