"""Standard gRPC health checking. grpclib's own service would need Google's protobuf."""

from collections.abc import Callable

import anyio

from .._core import limits
from .._core.errors import LimitExceeded, NotFound, ProtocolError, Unavailable
from .._wire.grpc.server import Handler
from .._wire.grpc.stream import Stream
from .._wire.messages import health
from .._wire.native import calls

WATCH = "/grpc.health.v1.Health/Watch"
_SERVICES = ("", "tensorflow.EventListener", "dbgstream.v1.Ingest", "dbgstream.v1.Control")
_REQUEST_SECONDS = 10.0
_State = health.HealthCheckResponseServingStatus


async def _service_asked_for(stream: Stream) -> str:
    stream.limit = limits.NAME_BYTES
    with anyio.move_on_after(_REQUEST_SECONDS):
        return (await calls.receive(stream, health.HealthCheckRequest)).service
    raise Unavailable("no request came")


def _rationed(handler: Handler) -> Handler:
    """These calls need no token, so they must not use up the streams that jobs need."""
    running: set[Stream] = set()

    async def handle(stream: Stream) -> None:
        if len(running) >= limits.HEALTH_CALLS:
            raise LimitExceeded(f"the listener is at its health call limit {limits.HEALTH_CALLS}")
        running.add(stream)
        try:
            await handler(stream)
        finally:
            running.remove(stream)

    return handle


def health_handlers(is_open: Callable[[], bool], is_well: Callable[[], bool]) -> dict[str, Handler]:
    def answer(service: str) -> bytes:
        state = _State.SERVING if is_open() and is_well() else _State.NOT_SERVING
        state = state if service in _SERVICES else _State.SERVICE_UNKNOWN
        return bytes(health.HealthCheckResponse(state))

    async def check(stream: Stream) -> None:
        if (service := await _service_asked_for(stream)) not in _SERVICES:
            raise NotFound(f"there is no service {service!r}")
        await stream.send(answer(service))

    async def watch(stream: Stream) -> None:
        service, last = await _service_asked_for(stream), None
        while not stream.lost:
            if stream.poll() is not None:
                raise ProtocolError("a health watch takes one request")
            if answer(service) != last:
                await stream.send(last := answer(service))
            elif is_open():
                await stream.changed.wait(calls.HEARTBEAT_SECONDS)
            else:
                return

    return {"/grpc.health.v1.Health/Check": _rationed(check), WATCH: _rationed(watch)}
