"""What a framework's adapter may ask of a publisher, beyond the public methods."""

from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, ParamSpec, Protocol

import anyio

from .._core.dtypes import Array
from .._core.errors import Error
from .._core.events import EVIDENCE, IDENTITY
from .._core.finding import Finding
from .._core.policies import Policy, TrapRequest
from .._core.rules import Trigger
from .emitter import Call, Emitter, complete
from .hold import Hold, Lookup
from .link import Link
from .links import LinkSet, State
from .requests import call_in

_SAVE_SECONDS = 10.0
_HOLD_END_SECONDS = 1.0
_OPEN = State.OPEN  # a member's lookup is slow

P = ParamSpec("P")

# Runs a coroutine on the senders' loop and waits for it, or raises `Closed`.
Block = Callable[[Coroutine[Any, Any, Any]], Any]


class Epoch(Protocol):
    epoch: int


class Adapter:
    """`publisher.adapter`, for any thread. Nothing here raises.

    On an event loop, an async publisher cannot wait in `save` and `deliver`, so they return False.
    """

    def __init__(self, links: LinkSet, emitter: Emitter, block: Block) -> None:
        self._links, self._emitter, self._block = links, emitter, block
        # Has the adapters send what they hold back, as before a flush.
        self.settle: Callable[[], None] = lambda: None
        # The links that kept `save` waiting in vain, with what they had acknowledged by then.
        self._stalled: dict[Link, int] = {}
        self._trap_handlers: dict[str, Callable[[TrapRequest], str | None]] = {}
        self._skip_handlers: dict[str, Callable[[], str | None]] = {}

    @property
    def break_timeout(self) -> float:
        """The seconds that the job's owner allows for a pause."""
        return self._links.options.break_timeout

    def on_close(self, function: Callable[[], object]) -> None:
        """Has `function` called once, in the thread that closes the publisher, while it is open."""
        self._links.before_close.append(function)

    def on_closing(self, function: Callable[[float], Awaitable[None]]) -> None:
        """Has an async publisher await `function` before that, with the seconds it may take."""
        self._links.closing.append(function)

    @property
    def epoch(self) -> int:
        """Changes whenever an answer of `is_wanted` may have. The same in every request."""
        return self._links.gates.epoch

    @property
    def gates(self) -> Epoch:
        """Has `epoch` as a plain attribute, for code that cannot afford a call."""
        return self._links.gates

    def on_gates_change(self, function: Callable[[], object]) -> None:
        """Has `function` called whenever the rules change, in any thread. It must not wait."""
        self._links.gates.on_change.append(function)

    def is_wanted(self, name: str, slot: int = 0) -> bool:
        """`is_open`, in the job or in any request: for answers that all threads share."""
        gates = self._links.gates
        try:
            key = gates.key(name, slot, IDENTITY)
        except Error as error:
            self._links.warn(f"{name!r:.200} cannot be tapped: {error}")
            return False
        return not key.shut and any(map(gates.may_fire_somewhere, key.gates))

    @property
    def has_watched_requests(self) -> bool:
        """Whether the job has ever opened a request, and some gate may be open."""
        gates = self._links.gates
        return gates.last_request_step > 0 and any(source.has_rules for source in gates.sources)

    def count_in_request(self, key: object) -> int | None:
        """How often the current request has counted `key` before. None outside requests.

        Requests overlap, so a count that starts again with each new step would mix them up.
        """
        request = self._links.gates.request()
        if request is None:
            return None
        counts = request._counts = request._counts or Counter()
        counts[key] += 1
        return counts[key] - 1

    def triggers(self, name: str, slot: int) -> list[tuple[int, Trigger]]:
        """What each URL's rules ask of a name, with the URL's position. Declares no name."""
        return [
            (link.position, trigger)
            for link in self._links.live
            for trigger in link.session.gate(name, slot, IDENTITY).triggers
        ]

    def forbid_edits(self, name: str, slot: int, op: str, reason: str) -> None:
        """Says that the job cannot use an edit of this tensor, so that no pause offers one."""
        with suppress(Error):  # a bad name is reported when it is tapped
            self._links.gates.key(name, slot, op).read_only = reason

    def send_vitals(self, step: int, values: Mapping[str, float]) -> None:
        """Adds one sample to the job's history, and never waits. `_core.vitals` has the names."""
        if self._links.state is _OPEN:
            self._links.vitals.add(step, values)

    def save(self, name: str, array: Array, step: int) -> bool:
        """Sends a tensor as evidence, whatever the gates are. True if a listener took it.

        Waits at most 10 s for room and 10 s for the answer. A listener that gives none is not
        waited for again until it does. With no listener the tensor is queued, if there is room.
        """
        listening = [
            link
            for link in self._links.connected()
            if self._stalled.get(link) != link.outbox.acknowledged
        ]
        ready = self._flush(listening, _SAVE_SECONDS)
        dropped = {link: link.outbox.dropped for link in ready}
        call = Call(name, 0, EVIDENCE, "", None, None, step, gated=False, urls=None, waits=False)
        call_in(self._links.gates.requests_at(step), complete, self._emitter.tap(call, array))
        answered = self._flush(ready, _SAVE_SECONDS)
        for link in listening:
            if link not in answered and link.outbox.queued_bytes:
                self._stalled[link] = link.outbox.acknowledged
        return any(link.outbox.dropped == dropped[link] for link in answered)

    def deliver(self, seconds: float) -> bool:
        """Waits until the connected listeners have acknowledged all that is queued.

        False if one has not in `seconds`, and at once if none is connected.
        """
        links = self._links.connected()
        return bool(links) and len(self._flush(links, seconds)) == len(links)

    def _flush(self, links: list[Link], seconds: float) -> list[Link]:
        if links:
            with suppress(Error):
                delivered: list[Link] = self._block(self._links.deliver(links, seconds))
                return delivered
        return []

    def on_trap_request(
        self, handler: Callable[[TrapRequest], str | None] | None, framework: str = ""
    ) -> None:
        """Has `handler` answer `dbgstream trap`, with a refusal or None. Each framework has one.

        It is called in the senders' thread, and must not wait.
        """
        self._links.trap.on_trap_request = _set_handler(self._trap_handlers, framework, handler)

    def on_skip_request(
        self, handler: Callable[[], str | None] | None, framework: str = ""
    ) -> None:
        """Has pauses offer `skip`. `handler` is called in the paused thread, and may refuse."""
        self._links.trap.on_skip_request = _set_handler(self._skip_handlers, framework, handler)

    def set_trap_status(self, policy: Policy | None, skipped: int) -> None:
        """For `status`: the trap's policy, or None if it is off, and the updates it has dropped."""
        trap = self._links.trap
        has_changed = policy != trap.policy
        trap.policy, trap.skipped = policy, skipped
        if has_changed:  # the count waits for the next heartbeat
            self._tell_sessions()

    @contextmanager
    def hold(self, finding: Finding, seconds: float, lookup: Lookup) -> Iterator[Hold]:
        """Shows listeners that the job waits at a fault, for `seconds` more at most.

        The caller does the waiting, in `Hold.wait`. That calls `lookup` with the name of each
        tensor that someone asks for; it returns None if there is no such tensor.
        """
        finding = replace(finding, run=self._links.options.run, rank=self._links.options.rank)
        hold = Hold(finding, seconds, lookup, self._on_hold_end)
        self._links.trap.holds.append(hold)
        try:
            self._tell_sessions()
            yield hold
        finally:
            hold.end(None)

    def _on_hold_end(self, hold: Hold) -> None:
        async def wait_until_heard() -> None:
            with anyio.move_on_after(_HOLD_END_SECONDS):
                for link in self._links.live:
                    while hold in link.shown_holds:
                        await link.changed.wait()

        self._links.trap.holds.remove(hold)
        self._tell_sessions()
        with suppress(Error):  # the job may be about to exit
            self._block(wait_until_heard())

    def _tell_sessions(self) -> None:
        for link in self._links.live:
            link.on_loop(link.news.notify)


def _set_handler(
    handlers: dict[str, Callable[P, str | None]],
    framework: str,
    handler: Callable[P, str | None] | None,
) -> Callable[P, str | None] | None:
    """Returns one handler that asks them all, and gives the first refusal."""
    if handler is None:
        handlers.pop(framework, None)
    else:
        handlers[framework] = handler
    everyone = list(handlers.values())

    def ask(*args: P.args, **kwargs: P.kwargs) -> str | None:
        refusals = [each(*args, **kwargs) for each in everyone]
        return next(filter(None, refusals), None)

    return ask if everyone else None
