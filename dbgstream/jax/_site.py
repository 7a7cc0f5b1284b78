"""The host's half of a tap."""

import itertools
import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from .._core.errors import Error
from .._core.events import Name
from .._core.notes import NoteKind
from .._core.rules import STRENGTH, Gate
from .._publish import SyncPublisher
from .._publish.requests import Requests, call_in
from ._callers import calling_requests, tapping
from ._compat import Placement

SHUT = -1

# By publisher, name and slot: the step of the last call, and its number within that step.
_calls: WeakKeyDictionary[SyncPublisher, dict[tuple[str, int], tuple[int, int]]] = (
    WeakKeyDictionary()
)
# Between a callback that asks and the one that sends: the requests, and the number of the call.
_tickets: dict[int, tuple[Requests, int]] = {}
_ticket_numbers = itertools.count()
_TICKETS = 1 << 16
_UNLABELLED = (
    "A tap in compiled JAX code could not tell its request, and went without one. That can happen "
    "as a rule arrives, and while another request is paused in such code."
)


@dataclass(frozen=True)
class Site:
    """Equal for equal names, so that JAX's caches of traced and compiled code keep working."""

    name: str
    dbg: SyncPublisher
    only_observes: bool = False  # in a program whose results nobody uses

    def declare(self, placement: Placement, x: Any) -> range:
        """Returns the slots that can fire. In `shard_map`, each device's shard has its own."""
        slots = range(math.prod(placement.mapped_axes.values()))
        with suppress(Error):  # a name past a limit must not fail the job; its gate reports it
            self.dbg.declare(
                Name(self.name, slot, dtype=x.dtype.name, shape=x.shape) for slot in slots
            )
        if not placement.is_partly_mapped:
            return slots
        text = (
            f"{self.name!r} cannot fire: JAX has no callbacks in a shard_map over some axes of "
            "the mesh only. Map over all of them, or tap outside it."
        )
        logging.getLogger("dbgstream").warning("%s", text)
        self.dbg.note(NoteKind.NOTICE, {"text": text})
        return range(0)

    def may_pause(self, slot: int) -> bool:
        triggers = self.dbg.adapter.triggers(self.name, slot)
        return any(each.strength == STRENGTH["break"] for _, each in triggers)

    def may_pause_this_request(self, slot: int) -> bool:
        step, request = self.dbg.current_step, self.dbg.current_request
        gate = Gate(each for _, each in self.dbg.adapter.triggers(self.name, slot))
        return request is not None and gate.may_break(step, request)

    def count_call(self, slot: int) -> int:
        in_request = self.dbg.adapter.count_in_request((self.name, slot))
        if in_request is not None:
            return in_request
        calls, step = _calls.setdefault(self.dbg, {}), self.dbg.current_step
        last_step, last = calls.get((self.name, slot), (None, 0))
        number = last + 1 if last_step == step else 0
        calls[self.name, slot] = step, number
        return number

    def ask(self, slot: int) -> int:
        """In a callback: a ticket for `send`, or SHUT if nobody wants this call."""
        adapter = self.dbg.adapter
        requests = calling_requests() if adapter.has_watched_requests else {}
        if requests is None and adapter.is_wanted(self.name, slot):
            self.dbg.note(NoteKind.NOTICE, {"text": _UNLABELLED})
        return call_in(requests, self._ask, slot, requests) if requests else self._ask(slot, {})

    def _ask(self, slot: int, requests: Requests) -> int:
        number = self.count_call(slot)
        # A breakpoint that was set during this call waits for the next, where an edit counts.
        if not self.dbg.is_open(self.name, slot) or (self.only_observes and self.may_pause(slot)):
            return SHUT
        ticket = next(_ticket_numbers) % _TICKETS
        _tickets[ticket] = requests, number
        return ticket

    def send(self, value: Any, slot: int, ticket: int) -> Any:
        requests, number = _tickets.pop(ticket, ({}, None))
        with tapping():
            return call_in(requests, self.dbg.tap, self.name, value, slot, iteration=number)

    def tap(self, value: Any) -> Any:
        return self.dbg.tap(self.name, value, iteration=self.count_call(0))
