"""Standard gRPC health checking. grpclib's own service would need Google's protobuf."""

from collections.abc import Callable

from .._core import limits
from .._core.errors import NotFound
from .._wire import native
from .._wire.messages import health
from .._wire.server import Handler
from .._wire.stream import Stream

WATCH = "/grpc.health.v1.Health/Watch"
_SERVICES = ("", "tensorflow.EventListener", "dbgstream.v1.Ingest", "dbgstream.v1.Control")
_State = health.HealthCheckResponseServingStatus


def health_handlers(is_open: Callable[[], bool], is_well: Callable[[], bool]) -> dict[str, Handler]:
    async def asked(stream: Stream) -> str:
        stream.limit = limits.NAME_BYTES
        return (await native.receive(stream, health.HealthCheckRequest)).service

    def answer(service: str) -> bytes:
        state = _State.SERVING if is_open() and is_well() else _State.NOT_SERVING
        state = state if service in _SERVICES else _State.SERVICE_UNKNOWN
        return bytes(health.HealthCheckResponse(state))

    async def check(stream: Stream) -> None:
        if (service := await asked(stream)) not in _SERVICES:
            raise NotFound(f"there is no service {service!r}")
        await stream.send(answer(service))

    async def watch(stream: Stream) -> None:
        service, last = await asked(stream), None
        while not stream.lost:
            if answer(service) != last:
                await stream.send(last := answer(service))
            elif is_open():
                await stream.changed.wait(native.HEARTBEAT_SECONDS)
            else:
                return

    return {"/grpc.health.v1.Health/Check": check, WATCH: watch}
