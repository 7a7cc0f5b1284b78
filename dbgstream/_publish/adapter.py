"""What a framework's adapter may ask of a publisher, beyond the public methods."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio

from .._core.dtypes import Array
from .._core.errors import Error
from .._core.events import EVIDENCE, IDENTITY
from .._core.rules import Trigger
from .emitter import Call, Emitter, complete
from .link import Link
from .links import LinkSet

_SAVE_SECONDS = 10.0

# Runs a coroutine on the senders' loop and waits for it, or raises `Closed`.
Block = Callable[[Coroutine[Any, Any, Any]], Any]


class Adapter:
    """`publisher.adapter`, for any thread. Nothing here raises.

    An async publisher cannot wait in `save` and `deliver`, so there they return False.
    """

    def __init__(self, links: LinkSet, emitter: Emitter, block: Block) -> None:
        self._links, self._emitter, self._block = links, emitter, block
        # The links that kept `save` waiting in vain, with what they had acknowledged by then.
        self._stalled: dict[Link, int] = {}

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
        complete(self._emitter.tap(call, array))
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
        """Those of `links` that acknowledge their queues in time."""
        flushed: list[Link] = []

        async def flush(link: Link) -> None:
            with suppress(Error):
                await link.flush(while_connected=True)
                flushed.append(link)

        async def flush_all() -> None:
            with anyio.move_on_after(seconds):
                async with anyio.create_task_group() as group:
                    for link in links:
                        group.start_soon(flush, link)

        if links:
            with suppress(Error):
                self._block(flush_all())
        return flushed
