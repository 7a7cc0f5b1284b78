"""The `Fault` call of the native protocol: one hold, as one listener sees it."""

from collections import deque
from functools import partial

from ..._core import limits
from ..._core.errors import Error, NotFound
from ..._core.policies import DECISIONS
from ..._wire.grpc.stream import Stream
from ..._wire.messages import parse, v1
from ..._wire.native import calls
from ..._wire.native.entries import Entry
from ..._wire.tasks import Signal, race
from ..hold import Hold

# A listener asks for one at a time, unless it has given up on some.
_MOST_LOOKUPS = 16


class FaultCall:
    """`news` is notified when the hold ends."""

    def __init__(self, stream: Stream, hold: Hold, news: Signal) -> None:
        self._stream, self._hold, self._news = stream, hold, news
        self._lookups: deque[v1.Lookup] = deque(maxlen=_MOST_LOOKUPS)

    async def run(self) -> None:
        """Lasts until the listener has heard how the hold ended."""
        self._stream.limit = limits.CONTROL_MESSAGE_BYTES
        await race(self._read_requests, self._write_reports)

    async def _read_requests(self) -> None:
        while (message := await self._stream.receive()) is not None:
            request = parse(v1.FaultRequest, message)
            if request.decision in DECISIONS:
                self._hold.choose(request.decision)
            if request.lookup:
                self._lookups.append(request.lookup)
                self._news.notify()

    async def _write_reports(self) -> None:
        stream, hold = self._stream, self._hold
        finding = calls.encode_finding(hold.finding)
        await stream.send(bytes(v1.FaultReport(finding=finding, seconds_left=hold.seconds_left)))
        while not hold.ended:
            if self._lookups:
                await self._answer(self._lookups.popleft())
            else:
                await self._news.wait()
        await stream.send(bytes(v1.FaultReport(ended=True, decision=hold.outcome or "")))
        stream.end()
        await stream.changed.until(lambda: stream.lost)

    async def _answer(self, lookup: v1.Lookup) -> None:
        """Gives up between messages when the hold ends: cancelling a send would end the call."""
        found: list[Entry] = []

        async def read() -> None:
            found.append(await self._hold.read_tensor(lookup.name))

        try:
            await race(read, partial(self._news.until, lambda: self._hold.ended))
        except Error as error:
            refusal = calls.short_text(str(error))
            report = v1.FaultReport(
                lookup=lookup.id, refusal=refusal, not_found=isinstance(error, NotFound)
            )
            await self._stream.send(bytes(report))
        if found:
            for message in calls.wrap_tensor(found[0], 1):
                if self._hold.ended:
                    break
                await self._stream.send(*message, bytes(v1.FaultReport(lookup=lookup.id)))
