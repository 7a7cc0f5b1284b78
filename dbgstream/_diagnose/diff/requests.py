"""Chooses two requests to compare."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._core.errors import InvalidArgument, NotFound
from ..._core.selection import Selection
from ..._core.source import Source


class Served(NamedTuple):
    """One request. An id that was used again has several."""

    request: str
    run: str
    rank: int
    step: int


def two_requests(a: Source, in_a: Selection, b: Source, in_b: Selection) -> tuple[Served, Served]:
    """The latest of each. Where both are the same one, A is the one before it with that id."""
    right = next(_latest_first(b, in_b))
    for left in _latest_first(a, in_a):
        if left != right or a is not b:
            return left, right
    raise InvalidArgument(f"both sides are the request {right.request!r}: name another")


def _latest_first(source: Source, selection: Selection) -> Iterator[Served]:
    """Raises unless exactly one id matches."""
    found: dict[Served, None] = {}
    for event in source.select(selection):
        served = Served(event.request or "", event.run, event.rank, event.step)
        first = next(iter(found), served)
        if served.request != first.request:
            raise InvalidArgument(
                f"{selection.request!r} matches several requests, such as {first.request!r} and "
                f"{served.request!r}: diff takes one for each side"
            )
        found[served] = None
    if not found:
        raise NotFound(
            f"no tensor of the request {selection.request!r} is recorded: "
            "watch values before it comes"
        )
    return iter(found)
