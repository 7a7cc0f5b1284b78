"""Topological order, for plans and for the nodes of a file."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from .._core.errors import InvalidArgument

T = TypeVar("T", bound=Hashable)


def topological(
    items: Sequence[T], followers: Callable[[T], Iterable[T]], name: Callable[[T], str]
) -> list[T]:
    """Each item before its followers, and otherwise in the given order. A cycle is an error."""
    position = {item: index for index, item in enumerate(items)}
    after = [[position[follower] for follower in followers(item)] for item in items]
    waits = [0] * len(items)
    for indices in after:
        for index in indices:
            waits[index] += 1
    ready = [index for index, count in enumerate(waits) if not count]
    order = []
    while ready:
        done = heapq.heappop(ready)
        order.append(items[done])
        for index in after[done]:
            waits[index] -= 1
            if not waits[index]:
                heapq.heappush(ready, index)
    if len(order) == len(items):
        return order
    # Whatever still waits does so for another that waits: going back must come round.
    before = {index: stuck for stuck, count in enumerate(waits) if count for index in after[stuck]}
    path: dict[int, int] = {}
    index = next(iter(before))
    while index not in path:
        path[index], index = len(path), before[index]
    cycle = [repr(name(items[member])) for member in reversed(list(path)[path[index] :])]
    shown = cycle if len(cycle) <= 10 else [*cycle[:10], "..."]
    raise InvalidArgument(
        f"the graph has a cycle outside a loop: {' -> '.join([*shown, cycle[0]])}"
    )
