"""Who may ask: the checks of Host, Origin and token, and the headers of every answer.

The token travels in a header or the query, never in a cookie. Browsers send a cookie to every
port of a host, and so to other users' servers on a shared machine.
"""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._core.errors import Unauthorized
from .._wire.addresses import is_loopback
from .exchange import refusal

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


def has_token(request: Request, token: str) -> bool:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
    return hmac.compare_digest(given.strip().encode(), token.encode())


def _names_loopback(authority: str) -> bool:
    """Any port will do: an SSH tunnel has its own."""
    try:
        return is_loopback(urlsplit(f"//{authority}").hostname or "")
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: str, local: bool) -> None:
        self._app, self._token, self._local = app, token, local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._refuse(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _refuse(self, request: Request) -> Response | None:
        host, path = request.headers.get("host", ""), request.scope["path"]
        if self._local and not _names_loopback(host):
            return refusal(Unauthorized(f"the host {host!r} is not this machine's loopback"), 403)
        origin = request.headers.get("origin")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return refusal(Unauthorized(f"requests from the origin {origin!r} are refused"), 403)
        holds_no_data = path in ("/", "/healthz") or path.startswith("/static/")
        if not (holds_no_data or has_token(request, self._token)):
            return refusal(Unauthorized("send the listener's token: 'Authorization: Bearer TOKEN'"))
        return None
