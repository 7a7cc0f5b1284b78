"""A `TrapService` over gRPC: the client's end and the listener's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from .._core.arrays import Bytes
from .._core.errors import InvalidArgument, ProtocolError, Unsupported
from .._core.events import TensorEvent
from .._core.policies import DECISIONS, POLICIES, Decision, TrapRequest
from .._core.status import FaultStatus, TrapAnswer
from .._wire.grpc.server import Handler
from .._wire.grpc.statuses import Unimplemented
from .._wire.grpc.stream import Stream
from .._wire.messages import parse, v1
from .._wire.native import calls
from .._wire.native.batch import Encoder, Message
from .faults import FaultReport, TrapService


class RemoteTraps:
    """`call` makes a call with one answer, and `events` one that streams batches."""

    def __init__(
        self,
        url: str,
        call: Callable[[str, Iterable[Message]], Awaitable[Bytes]],
        events: Callable[[str, v1.FaultQuery], AsyncIterator[TensorEvent]],
    ) -> None:
        self._url, self._call, self._events = url, call, events

    async def _ask(self, method: str, request: bytes) -> Bytes:
        try:
            return await self._call(method, [[request]])
        except Unimplemented:
            raise Unsupported(
                f"the listener at {self._url} is too old to know of traps and faults: "
                "restart it with this version of dbgstream, and its jobs will reconnect"
            ) from None

    async def set_trap(self, request: TrapRequest, run: str | None) -> list[TrapAnswer]:
        message = v1.SetTrapRequest(v1.TrapRequest(0, request.on, request.on_fault), run)
        answers = parse(v1.TrapResults, await self._ask("SetTrap", bytes(message)))
        return [calls.convert(result, TrapAnswer) for result in answers.results]

    async def list_faults(self) -> list[FaultStatus]:
        answer = parse(v1.FaultList, await self._ask("ListFaults", b""))
        return [calls.convert(status, FaultStatus) for status in answer.faults]

    async def get_fault(self, fault: str) -> FaultReport:
        state = parse(v1.FaultState, await self._ask("GetFault", bytes(v1.FaultQuery(fault))))
        status = calls.convert(state.status or v1.FaultStatus(), FaultStatus)
        decision = state.decision if state.decision in DECISIONS else None
        return FaultReport(status, calls.decode_finding(state.finding), state.ended, decision)

    async def read_tensor(self, fault: str, name: str, rank: int) -> TensorEvent:
        request = v1.FaultQuery(fault, name, rank)
        events = [event async for event in self._events("ReadTensor", request)]
        if len(events) != 1:
            raise ProtocolError(f"the listener answered with {len(events)} tensors, not one")
        return events[0]

    async def decide(self, fault: str, decision: Decision) -> None:
        await self._ask("Decide", bytes(v1.FaultQuery(fault, decision=decision)))


def trap_handlers(traps: TrapService) -> dict[str, Handler]:
    """By the name of the method."""

    async def set_trap(stream: Stream) -> None:
        message = await calls.request(stream, v1.SetTrapRequest)
        wanted = message.request or v1.TrapRequest()
        policy = wanted.on_fault
        if not (policy is None or policy in POLICIES):
            raise InvalidArgument(f"this listener does not know the policy {policy!r}")
        answers = await traps.set_trap(TrapRequest(wanted.on, policy), message.run)
        results = [calls.convert(answer, v1.TrapResult) for answer in answers]
        await stream.send(bytes(v1.TrapResults(results)))

    async def list_faults(stream: Stream) -> None:
        faults = [calls.convert(status, v1.FaultStatus) for status in await traps.list_faults()]
        await stream.send(bytes(v1.FaultList(faults)))

    async def get_fault(stream: Stream) -> None:
        report = await traps.get_fault((await calls.request(stream, v1.FaultQuery)).id)
        status, finding = calls.convert(report.status, v1.FaultStatus), report.finding
        state = v1.FaultState(
            status, calls.encode_finding(finding), report.ended, report.decision or ""
        )
        await stream.send(bytes(state))

    async def read_tensor(stream: Stream) -> None:
        query = await calls.request(stream, v1.FaultQuery)
        event = await traps.read_tensor(query.id, query.name, query.rank)
        await calls.send_all(stream, Encoder().encode_items([event]))

    async def decide(stream: Stream) -> None:
        query = await calls.request(stream, v1.FaultQuery)
        if query.decision not in DECISIONS:
            raise InvalidArgument(f"this listener does not know the decision {query.decision!r}")
        await traps.decide(query.id, query.decision)
        await stream.send()

    return {
        "SetTrap": set_trap,
        "ListFaults": list_faults,
        "GetFault": get_fault,
        "ReadTensor": read_tensor,
        "Decide": decide,
    }
