"""URLs, and where a user's own listener and its token are found."""

import ipaddress
import os
import re
import secrets
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from .._core.errors import InvalidArgument
from .places import default_socket, state_directory

DEFAULT_PORT = 6064
_FORMS = "use grpc://host:port, grpcs://host:port, unix:///path or file:///directory"


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    host: str = ""
    port: int = 0
    path: str = ""

    @property
    def target(self) -> str:
        """HOST:PORT, or the path."""
        if not self.host:
            return self.path
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        if self.host:
            return f"{self.scheme}://{self.target}{self.path}"
        return f"{self.scheme}://{quote(os.fsencode(self.path))}"

    @property
    def is_local(self) -> bool:
        return not self.host or is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_url(text: str) -> Address:
    """Also reads `host:port`, a bare port, and a socket's path."""
    if not isinstance(text, str):
        raise InvalidArgument(f"a URL must be text, not {type(text).__name__}: {_FORMS}")
    url = text.strip()
    if url.startswith(("/", "~", ".")) or _is_socket_name(url):
        return Address("unix", path=_absolute(url, text))
    if local := re.fullmatch(r"(?is)(unix|file):(?://(?:localhost(?=/))?)?(.*)", url):
        path = unquote(local[2], errors="surrogateescape")
        return Address(local[1].lower(), path=_absolute(path, text))
    if re.fullmatch(r":?[0-9]+", url):
        url = f"127.0.0.1:{url.lstrip(':')}"
    try:
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        host, port = parts.hostname, parts.port
    except ValueError as error:
        hint = "; an IPv6 address goes in brackets" if "::" in url and "[" not in url else ""
        raise InvalidArgument(f"malformed URL {text!r}: {error}{hint}") from None
    if parts.scheme not in ("grpc", "grpcs"):
        raise InvalidArgument(f"unknown scheme {parts.scheme!r} in the URL {text!r}: {_FORMS}")
    if not host or not re.fullmatch(r"[a-z0-9_.:%-]+", host, re.IGNORECASE):
        raise InvalidArgument(f"malformed URL {text!r}: it has no valid host; {_FORMS}")
    if port == 0 or parts.query or parts.fragment or "@" in parts.netloc:
        raise InvalidArgument(f"malformed URL {text!r}: {_FORMS}, with a port from 1 to 65535")
    return Address(parts.scheme, host, port or DEFAULT_PORT, parts.path.rstrip("/"))


def _is_socket_name(url: str) -> bool:
    """As in `listener.sock` and `run/listener`: a host with a path after it has a port too."""
    return ":" not in url and (url.endswith((".sock", ".socket")) or "/" in url)


def _absolute(path: str, url: str) -> str:
    if not path or "\0" in path:
        raise InvalidArgument(f"malformed URL {url!r}: it has no valid path; {_FORMS}")
    return os.path.abspath(os.path.expanduser(path))


def parse_urls(text: str) -> list[Address]:
    """Several URLs with commas between them, as DBGSTREAM_URL holds them."""
    urls = [url for url in text.split(",") if url.strip()] or [text]
    return list(dict.fromkeys(map(parse_url, urls)))


def chosen_url() -> str | None:
    return os.environ.get("DBGSTREAM_URL", "").strip() or None


def default_url() -> str:
    return chosen_url() or Address("unix", path=str(default_socket())).url


def check_token(token: str) -> str:
    """Without the spaces that come with pasting. The error never shows the token."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,512}", token.strip()):
        raise InvalidArgument("a token must be 1 to 512 printable ASCII characters, with no spaces")
    return token.strip()


def new_token() -> str:
    return secrets.token_hex(24)


def stored_token(create: bool = False) -> str | None:
    """The token that `dbgstream serve` keeps across restarts."""
    path = state_directory() / "token"
    if create and not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    token = path.read_text("utf-8-sig").strip() if os.access(path, os.R_OK) else ""
    if create and not token:
        path.write_text(token := new_token())
    return token or None


def token_for(address: Address, token: str | None) -> str | None:
    """What to show the listener at `address`. The stored token never leaves this machine."""
    token = token or os.environ.get("DBGSTREAM_TOKEN", "").strip()
    if not token and address.host and address.is_local:
        token = stored_token()
    return check_token(token) if token else None
