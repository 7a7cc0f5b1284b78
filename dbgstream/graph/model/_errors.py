"""Errors that say which node is at fault, or which name was perhaps meant."""

import contextlib
from collections.abc import Iterable, Iterator

from ..._core.errors import Error, NotFound
from ..._core.patterns import close_names


def not_found(what: str, name: str, known: Iterable[str]) -> NotFound:
    close = " or ".join(map(repr, close_names(name, known)))
    return NotFound(f"no {what} is named {name!r}" + (f"; did you mean {close}?" if close else ""))


@contextlib.contextmanager
def blaming_node(name: str, op: str) -> Iterator[None]:
    """Puts the node's name in front of errors."""
    try:
        yield
    except Error as error:
        raise type(error)(f"node {name!r} ({op}): {error}") from None
