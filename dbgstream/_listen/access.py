"""Who may call what. The unix socket is private to its user, so it needs no token."""

import hmac
from collections.abc import Mapping

from .._core.errors import Unauthorized
from .._wire.grpc.server import Handler
from .._wire.grpc.stream import Stream


def require_token(handlers: Mapping[str, Handler], token: str) -> dict[str, Handler]:
    expected = f"Bearer {token}".encode()

    def guarded(handler: Handler) -> Handler:
        async def handle(stream: Stream) -> None:
            shown = stream.headers.get("authorization", "").encode("latin-1")
            if not (stream.is_unix or hmac.compare_digest(shown, expected)):
                problem = "the token is wrong" if shown else "the listener needs its token"
                raise Unauthorized(f"{problem}: pass token=, or set DBGSTREAM_TOKEN")
            await handler(stream)

        return handle

    return {method: guarded(handler) for method, handler in handlers.items()}
