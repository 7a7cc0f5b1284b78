"""The ids of requests. They often come from a server's clients, so no id is an error."""

import hashlib
import itertools
import os

from . import limits
from .errors import InvalidArgument
from .events import check_text

_DIGEST_BYTES = 8


def request_id(given: object) -> str:
    """`given` as text within the limit. A longer id keeps its start, and a hash of the whole."""
    if type(given) is str and 0 < len(given) <= limits.REQUEST_BYTES and given.isascii():
        return given
    if given is None:
        return _new_ids.take()
    text = given.decode(errors="backslashreplace") if isinstance(given, bytes) else str(given)
    data = text.encode(errors="backslashreplace")
    if len(data) <= limits.REQUEST_BYTES:
        return data.decode() or _new_ids.take()
    ending = "~" + hashlib.blake2b(data, digest_size=_DIGEST_BYTES).hexdigest()
    return data[: limits.REQUEST_BYTES - len(ending)].decode(errors="ignore") + ending


def request_pattern(given: object) -> str | None:
    """Checks a `request=`. Whatever was given to `Publisher.request` selects that request."""
    if given is None:
        return None
    if given in ("", b""):
        raise InvalidArgument("the request pattern is empty; use '*' for every request")
    if isinstance(given, list | tuple | set | bool):
        raise InvalidArgument(f"request must be one id or pattern, not a {type(given).__name__}")
    if isinstance(given, str) and "*" in given:
        check_text("a request pattern", given)
        return given
    return request_id(given)


class _NewIds:
    """Unique among processes, with no system call for each."""

    def restart(self) -> None:
        self._prefix, self._numbers = os.urandom(5).hex(), itertools.count(1)

    def take(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"


_new_ids = _NewIds()
_new_ids.restart()
os.register_at_fork(after_in_child=_new_ids.restart)
