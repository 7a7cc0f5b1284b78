"""Our errors as gRPC statuses, and what a server or a proxy answered as our errors."""

from collections.abc import Mapping

from grpclib.const import Status
from grpclib.metadata import decode_grpc_message, encode_grpc_message

from ..._core import errors


class Unimplemented(errors.Unsupported):
    """The server has no such method."""


class Refused(errors.ProtocolError):
    """The server ended the call with a status that is none of ours."""


class NotGrpc(errors.Error):
    """A proxy or a web server answered. That says nothing against the messages that were sent."""


_STATUSES: dict[type[errors.Error], Status] = {
    errors.InvalidArgument: Status.INVALID_ARGUMENT,
    errors.ProtocolError: Status.INVALID_ARGUMENT,
    errors.NotFound: Status.NOT_FOUND,
    errors.Unsupported: Status.FAILED_PRECONDITION,
    errors.PauseEnded: Status.FAILED_PRECONDITION,
    errors.LimitExceeded: Status.RESOURCE_EXHAUSTED,
    errors.Lagged: Status.RESOURCE_EXHAUSTED,
    errors.Unauthorized: Status.UNAUTHENTICATED,
    errors.RecordingError: Status.UNAVAILABLE,
    errors.Unavailable: Status.UNAVAILABLE,
    errors.Closed: Status.UNAVAILABLE,
    Unimplemented: Status.UNIMPLEMENTED,
}
_BY_NAME = {kind.__name__: kind for kind in _STATUSES} | {"Closed": errors.Unavailable}
# For a status that does not name one of our errors.
_BY_CODE: dict[str, type[errors.Error]] = {
    str(Status.UNIMPLEMENTED.value): Unimplemented,
    str(Status.UNAVAILABLE.value): errors.Unavailable,
    str(Status.CANCELLED.value): errors.Unavailable,
    str(Status.UNAUTHENTICATED.value): errors.Unauthorized,
    str(Status.PERMISSION_DENIED.value): errors.Unauthorized,
}
# gRPC's mapping, for an answer with no gRPC status. The rest are UNKNOWN.
_OF_HTTP = {
    "400": Status.INTERNAL,
    "401": Status.UNAUTHENTICATED,
    "403": Status.PERMISSION_DENIED,
    "404": Status.UNIMPLEMENTED,
    **dict.fromkeys(["429", "502", "503", "504"], Status.UNAVAILABLE),
}


def trailers_for(error: BaseException | None) -> list[tuple[str, str]]:
    if error is None:
        return [("grpc-status", "0")]
    kind = next((kind for kind in type(error).__mro__ if kind in _STATUSES), None)
    return [
        ("grpc-status", str(_STATUSES[kind].value if kind else Status.INTERNAL.value)),
        ("grpc-message", encode_grpc_message(str(error)[:1000])),
        ("dbgstream-error", kind.__name__ if kind else ""),
    ]


def check_trailers(trailers: Mapping[str, str]) -> None:
    """Raises the error that ended the call."""
    code = trailers.get("grpc-status", "missing")
    if code != "0":
        kind = _BY_NAME.get(trailers.get("dbgstream-error", "")) or _BY_CODE.get(code)
        text = decode_grpc_message(trailers.get("grpc-message", ""))
        raise kind(text) if kind else Refused(f"gRPC status {code}: {text}")


def check_is_grpc(headers: Mapping[str, str], server: str) -> None:
    """Raises if a response is plain HTTP, whose body is a page and not messages."""
    code, content = headers.get(":status", ""), headers.get("content-type", "")
    if "grpc-status" in headers or (code == "200" and content.startswith("application/grpc")):
        return
    status = _OF_HTTP.get(code, Status.UNKNOWN)
    advice = ": lift its limit on the size of a request" if code == "413" else ""
    raise _BY_CODE.get(str(status.value), NotGrpc)(
        f"a proxy or web server at {server} answered with HTTP status {code:.3}, "
        f"and not with gRPC ({status.name}){advice}"
    )
