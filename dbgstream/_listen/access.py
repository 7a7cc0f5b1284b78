"""Who may call what. The unix socket is private to its user, so it needs no token."""

import hmac
import logging
import os
from collections.abc import Mapping

from .._core.errors import Unauthorized
from .._wire.grpc.server import Handler
from .._wire.grpc.stream import Stream

log = logging.getLogger("dbgstream")
_REMEDY = "pass token=, or set DBGSTREAM_TOKEN"
_MOST_LOGGED = 100


def require_token(handlers: Mapping[str, Handler], token: str) -> dict[str, Handler]:
    def guarded(handler: Handler) -> Handler:
        async def handle(stream: Stream) -> None:
            if not (stream.is_unix or _shows(stream, token)):
                is_wrong = "authorization" in stream.headers
                problem = "the token is wrong" if is_wrong else "the listener needs its token"
                raise Unauthorized(f"{problem}: {_REMEDY}")
            await handler(stream)

        return handle

    return {method: guarded(handler) for method, handler in handlers.items()}


def require_own_user(handlers: Mapping[str, Handler], token: str) -> dict[str, Handler]:
    """Other users need the token. Where the system cannot tell users apart, nobody does."""
    logged: set[int | None] = set()

    def guarded(handler: Handler) -> Handler:
        async def handle(stream: Stream) -> None:
            user = stream.peer_user
            if user not in (None, os.geteuid()) and not _shows(stream, token):
                if user not in logged and len(logged) < _MOST_LOGGED:
                    logged.add(user)
                    log.warning("dbgstream: refused a job without the token, of user id %d", user)
                raise Unauthorized(
                    "the listener needs its token from other users, and so from a proxy or "
                    f"tunnel that runs as one: {_REMEDY}. TensorFlow needs --allow-tensorflow"
                )
            await handler(stream)

        return handle

    return {method: guarded(handler) for method, handler in handlers.items()}


def _shows(stream: Stream, token: str) -> bool:
    shown = stream.headers.get("authorization", "").encode("latin-1")
    return hmac.compare_digest(shown, f"Bearer {token}".encode())
